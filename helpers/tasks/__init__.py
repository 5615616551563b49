"""Problems, the families that they are drawn from, and the tasks that models learn."""
