"""The container service, which makes a pod for each episode, so that no pod of a job needs rights on the cluster."""
