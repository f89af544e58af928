"""The op interface on torch and Triton. Imported only when a configuration asks for it."""
