"""Files and hub data sets, read as problems."""
