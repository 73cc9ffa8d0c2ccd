"""Guards and durable sagas that keep a service correct when the services it calls fail."""
