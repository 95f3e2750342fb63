"""These files are copied into the sandbox and run there, so they may import only the standard library and each other.

They share an interpreter with the model's code. Nothing that protects the host depends on them.
"""
