"""The stress test: accuracy under everyday changes to pictures, each at five strengths."""
