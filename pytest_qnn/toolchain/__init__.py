"""Finding the QNN SDK, and capturing, quantizing and lowering a module with it."""
