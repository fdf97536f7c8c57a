"""Drawing the random axes of a space. Only validation scores ever steer it."""
