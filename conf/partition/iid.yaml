name: iid
