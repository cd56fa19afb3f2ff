"""C-Former: tokens sit on tiles, and each layer splits the flow on a tile's edges into three channels."""
