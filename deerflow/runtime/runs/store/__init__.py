"""Where runs are kept. The store is the truth; a dispatcher only acts on it."""
