raise RuntimeError("this module needs the real world")
