def ask():
    raise RuntimeError("the real model was called")
