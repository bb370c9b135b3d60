"""What `setup.py` needs to build the CUDA back end. It is not installed."""
