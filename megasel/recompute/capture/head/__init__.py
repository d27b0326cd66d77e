"""The output layer and the loss, with one copy of the logits or with none.

A plain loss makes several tensors as large as the logits: a copy in fp32, the log-softmax, and the
gradient of each. Here the output layer returns a *lazy* tensor instead. An op that treats each row
alone, such as a cast or a softmax, is then only noted in a *formula*. Formulas are evaluated when
a small result is needed, such as the loss, and then only a *piece* of a few rows at a time.

Autograd sees ordinary ops, so its backward pass builds the formula of the logits' gradient in the
same way. The output layer's backward pass evaluates that formula, and writes each piece over the
logits. The kernels are torch's own, so every bit is that of the plain model.

With `exact=False`, the logits themselves may exist only a *slice* of rows at a time.

1. `source` holds the logits, or computes them again.
2. `formulas` describes and evaluates what has been done to them.
3. `rules` says what each operator does with a formula, and `lazy` is the tensor that users get.
4. `losses` takes over two functions whose gradients the rules alone would not keep small.
5. `layer` replaces the output layer's matmul.
"""
