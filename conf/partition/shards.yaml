name: shards
per_client: 2
