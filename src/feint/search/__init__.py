"""The search for fooling inputs, and the machinery that makes its passes cheap."""
