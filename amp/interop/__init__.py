"""Work with other frameworks' models. Each subpackage needs the extra of its name."""
