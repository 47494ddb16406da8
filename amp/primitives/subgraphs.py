"""These ops run the subgraph in `Node.body`, and change only how it is differentiated.

No backend meets one, since `Graph.leaves` puts each subgraph's nodes in its place.
"""

from amp.primitives.declaration import Kind, Primitive

recompute = Primitive("recompute", Kind.OTHER, lambda body: body, (), (), variadic=True)
"""What the subgraph's gradient needs is not saved, but computed again in the backward pass."""

custom_vjp = Primitive("custom_vjp", Kind.OTHER, lambda body: body, (), (), variadic=True)
"""On the attribute `tape`, the attribute `step` takes the place of the subgraph's gradient."""
