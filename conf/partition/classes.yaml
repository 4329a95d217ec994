name: classes
per_client: 2
