"""The compiled auction engine and the buffers that it works on."""
