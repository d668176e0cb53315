"""Pods: several hosts, reached over ssh or started here, that run one JAX program together."""
