"""An example project. Its model is scripted: it needs no API key and no network."""
