"""What every other layer speaks of: formats, trees, graphs, source sites and errors."""
