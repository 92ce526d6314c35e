"""The gateway for bert-as-service's own client."""
