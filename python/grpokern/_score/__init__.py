"""`score`: packing, the layers and the head."""
