import itertools
import sys

import parts
import torch

model, training, validation = parts.WithLoss(), parts.loader(), parts.loader(held_out=True)
optimizer = torch.optim.AdamW(model.parameters(), parts.RATE)
epochs, most_batches = map(int, sys.argv[1:])
for _ in range(epochs):
    model.train()
    for batch in itertools.islice(training, most_batches):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(sum(model(**batch)["loss"].item() for batch in validation) / len(validation))
