"""What all the other folders use, and which knows no model."""
