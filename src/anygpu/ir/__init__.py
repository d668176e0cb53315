"""The three intermediate representations (Graph, Kernel, Plan) and the Target they are made for."""
