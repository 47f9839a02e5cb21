"""One plain function a command. These are the Python API."""
