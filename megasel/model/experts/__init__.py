"""A mixture of experts that drops no token, and whose memory does not depend on its router.

Each token has a *slot* for each expert that it chooses, and sends its hidden state there as a
*row*. A rank always sends the same number of rows, but may receive those of all ranks. The rows
therefore travel in *rounds*, through buffers of a fixed size. The first few rounds hold as many
rows as an even router gives a rank. They are the *quota*, and a plan may keep their activations.
Any further rounds are the *overflow*, whose activations exist for only one round at a time.

1. `router` chooses the experts, weighs them, and adds the losses that balance them.
2. `rounds` works out on the host which rows travel in which round.
3. `exchange` moves a round's rows to their experts, and the results back.
4. `mlp` has the experts' weights, and the ops that apply them.
5. `layer` names those ops on the tape.
"""
