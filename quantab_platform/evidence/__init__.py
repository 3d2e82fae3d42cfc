"""An experiment's users and events, from the store or from a warehouse."""
