"""Tables, transactions, and a store for each resource."""
