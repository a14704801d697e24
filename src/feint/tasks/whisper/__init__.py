"""The task `transcribe` for Whisper, which writes its transcript token by token."""

from feint.tasks.whisper.task import WhisperTranscription

__all__ = ["WhisperTranscription"]
