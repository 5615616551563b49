"""Files that are checked when they are read, and the rules that keep training runs apart."""
