"""Kubernetes as the operator sees it: kinds, a client, objects and an informer. Nothing here decides."""
