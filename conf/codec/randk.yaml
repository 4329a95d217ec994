name: randk
ratio: 0.1
