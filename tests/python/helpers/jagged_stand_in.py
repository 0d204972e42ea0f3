"""Stand-ins for TorchRec's jagged tensors, so that the tests need no TorchRec."""


class JaggedTensor:
    """The methods of TorchRec's class that embank may rely on."""

    def __init__(self, values, lengths, weights=None):
        self.values, self.lengths = lambda: values, lambda: lengths
        self.weights_or_none = lambda: weights


class KeyedJaggedTensor(JaggedTensor):
    def __init__(self, keys, values, lengths=None, weights=None, **variable):
        strides = [sum(each) for each in variable.get("stride_per_key_per_rank", [])]
        super().__init__(values, lengths, weights)
        self.keys, self.stride_per_key = lambda: keys, lambda: strides
        self.variable_stride_per_key = lambda: bool(strides)
        self.inverse_indices_or_none = lambda: variable.get("inverse_indices")
