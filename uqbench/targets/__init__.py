"""What a network predicts. Each kind of target is one module with a subclass of `base.Target`."""
