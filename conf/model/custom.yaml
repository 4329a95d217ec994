name: custom
_target_: null # a subclass of torch.nn.Module
