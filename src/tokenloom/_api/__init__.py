"""Wire formats. A handler takes a typed request and knows no transport; `http` carries it."""
