"""The intermediate representation: values, nodes, graphs, their checker, and plans."""
