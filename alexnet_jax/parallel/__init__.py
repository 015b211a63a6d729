"""The mesh, the layouts, what they cost, and starting several processes."""
