"""The geometry of each space, and the reader of a curve's homotopy class. Nothing here is public."""
