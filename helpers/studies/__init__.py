"""Each folder is one study, with its own model, recipe or analysis. The core imports none."""
