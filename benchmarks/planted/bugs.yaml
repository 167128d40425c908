# Silent bugs, each a single edit to one file of a project in projects/. The labels are model-labelled.
# `old` occurs exactly once in `file`. Every variant runs a training step without an error.

# line_plain
- name: target-loses-its-axis
  project: line_plain
  what: Targets have shape (batch,) and predictions (batch, 1), so the loss compares every pair.
  file: project.py
  old: "return x, y"
  new: "return x, y[0]"
- name: intercept-is-no-parameter
  project: line_plain
  what: The intercept is a bare tensor, so it is neither trained nor saved.
  file: project.py
  old: "nn.Parameter(torch.zeros(1))"
  new: "torch.zeros(1, requires_grad=True)"
- name: square-after-mean
  project: line_plain
  what: The errors are averaged before they are squared, so opposite errors cancel.
  file: project.py
  old: ".square().mean()"
  new: ".mean().square()"
- name: normalised-in-place
  project: line_plain
  what: Each read normalises the stored input again.
  file: project.py
  old: "x = (self.x[index] - X_MEAN) / X_STD"
  new: "x = self.x[index].sub_(X_MEAN).div_(X_STD)"
- name: step-decay-per-update
  project: line_plain
  what: A schedule meant for epochs halves the rate every four updates.
  file: config.yaml
  old: ", interval: epoch}"
  new: "}"
- name: validation-has-the-training-seed
  project: line_plain
  what: The validation inputs are the first training inputs, because both splits use one seed.
  file: config.yaml
  old: "size: 64, seed: 1"
  new: "size: 64, seed: 0"

# line_lightning
- name: manual-step-without-zero-grad
  project: line_lightning
  what: Under manual optimization the gradients are never cleared.
  file: project.py
  old: "        optimizer.zero_grad()\n"
  new: ""
- name: zero-grad-after-backward
  project: line_lightning
  what: The gradients are cleared between the backward pass and the step.
  file: project.py
  old: "        optimizer.zero_grad()\n        self.manual_backward(loss)\n"
  new: "        self.manual_backward(loss)\n        optimizer.zero_grad()\n"
- name: manual-scheduler-never-stepped
  project: line_lightning
  what: The scheduler is left to Lightning, which does not step it under manual optimization.
  file: project.py
  old: "    def on_train_epoch_end(self):\n        self.lr_schedulers().step()\n\n"
  new: ""
- name: inputs-and-targets-split-apart
  project: line_lightning
  what: The training inputs are taken in shuffled order and their targets in the original one.
  file: project.py
  old: "TensorDataset(x[train], y[train])"
  new: "TensorDataset(x[train], y[:cut])"
- name: val-loader-serves-training-set
  project: line_lightning
  what: The validation loader was copied from the training loader and still reads the training set.
  file: project.py
  old: "DataLoader(self.val_set,"
  new: "DataLoader(self.train_set,"
- name: validation-error-keeps-its-sign
  project: line_lightning
  what: The validation error lacks its absolute value, so errors cancel and it can be negative.
  file: project.py
  old: "(self(x) - y).abs().mean()"
  new: "(self(x) - y).mean()"
- name: optimizer-rebuilt-in-each-step
  project: line_lightning
  what: The step calls configure_optimizers for its optimizer, so the schedule acts on one that is never used.
  file: project.py
  old: "self.optimizers()"
  new: "self.configure_optimizers()[0][0]"
- name: manual-scheduler-in-batch-hook
  project: line_lightning
  what: A decay meant for epochs is stepped after every batch, so the rate dies within two epochs.
  file: project.py
  old: "def on_train_epoch_end(self):"
  new: "def on_train_batch_end(self, outputs, batch, batch_idx):"

# digits_plain
- name: softmax-before-cross-entropy
  project: digits_plain
  what: The model returns probabilities to a loss that expects logits.
  file: project.py
  old: "return self.head(x)"
  new: "return self.head(x).softmax(dim=1)"
- name: blocks-in-a-python-list
  project: digits_plain
  what: The blocks are held in a plain list, so they are not trained, saved or put in eval mode.
  file: project.py
  old: "nn.ModuleList([Block(width) for _ in range(depth)])"
  new: "[Block(width) for _ in range(depth)]"
- name: one-block-repeated
  project: digits_plain
  what: Multiplying the list repeats one block, so all depths share weights and batch statistics.
  file: project.py
  old: "[Block(width) for _ in range(depth)]"
  new: "[Block(width)] * depth"
- name: functional-dropout-in-eval
  project: digits_plain
  what: Functional dropout is not told the mode, so it stays on in evaluation.
  file: project.py
  old: ", training=self.training)"
  new: ")"
- name: pixels-scaled-by-255
  project: digits_plain
  what: Pixels that run to 16 are divided by 255, so the normalised images are almost constant.
  file: project.py
  old: "self.images[index] / 16"
  new: "self.images[index] / 255"
- name: label-among-the-pixels
  project: digits_plain
  what: The columns are sliced as if the label came first, so it becomes the last pixel.
  file: project.py
  old: "rows[:, :64]"
  new: "rows[:, 1:]"
- name: augmentation-reseeds-torch
  project: digits_plain
  what: The global generator is seeded on every read, so all images get the same augmentation in every epoch.
  file: project.py
  old: "        if self.augment:\n"
  new: "        if self.augment:\n            torch.manual_seed(42)\n"
- name: unseeded-split
  project: digits_plain
  what: Each split shuffles the rows in its own way, so most validation images are also trained on.
  file: project.py
  old: "default_rng(0)"
  new: "default_rng()"
- name: batch-norm-momentum-from-keras
  project: digits_plain
  what: The momentum follows the opposite convention, so the running statistics are those of the last batch.
  file: project.py
  old: "nn.BatchNorm2d(width)"
  new: "nn.BatchNorm2d(width, momentum=0.99)"
- name: accuracy-broadcasts
  project: digits_plain
  what: A kept axis makes the accuracy compare every prediction with every label of its batch.
  file: project.py
  old: "argmax(dim=1)\n        return {\"correct\": (predicted == batch[\"label\"]).float()}"
  new: "argmax(dim=1, keepdim=True)\n        return {\"correct\": (predicted == batch[\"label\"]).float().flatten()}"
- name: validation-is-augmented
  project: digits_plain
  what: The validation images are randomly shifted and noised.
  file: config.yaml
  old: "augment: false"
  new: "augment: true"
- name: rate-lacks-its-minus
  project: digits_plain
  what: The learning rate is 5e3 in place of 5e-3.
  file: config.yaml
  old: "lr: 5.0e-3"
  new: "lr: 5.0e+3"

# digits_lightning
- name: training-step-returns-nothing
  project: digits_lightning
  what: The training step does not return its loss, so Lightning skips every update.
  file: project.py
  old: "        return loss\n"
  new: ""
- name: one-cycle-stepped-per-epoch
  project: digits_lightning
  what: The one-cycle schedule is left at Lightning's default interval, so it never leaves its warm-up.
  file: project.py
  old: "{\"scheduler\": scheduler, \"interval\": \"step\"}"
  new: "scheduler"
- name: scheduler-under-the-wrong-key
  project: digits_lightning
  what: The scheduler is returned under a key that Lightning ignores, so the rate stays at its low start.
  file: project.py
  old: "\"lr_scheduler\": {"
  new: "\"scheduler\": {"
- name: metric-never-reset
  project: digits_lightning
  what: The validation accuracy is computed by hand and never reset, so it averages over all epochs.
  file: project.py
  old: "        self.val_accuracy.reset()\n"
  new: ""
- name: metric-shared-by-both-splits
  project: digits_lightning
  what: Training and validation update one metric object, so the validation accuracy is mostly of training batches.
  file: project.py
  old: "self.val_accuracy = MulticlassAccuracy(10, average=\"micro\")"
  new: "self.val_accuracy = self.train_accuracy"
- name: sorted-data-not-shuffled
  project: digits_lightning
  what: The training loader does not shuffle data that is sorted by class.
  file: project.py
  old: "shuffle=True, "
  new: ""
- name: validation-not-normalised
  project: digits_lightning
  what: The validation transform leaves out the normalisation.
  file: project.py
  old: "Digits(rows[held_back], normalize)"
  new: "Digits(rows[held_back], nn.Identity())"
- name: split-by-position-of-sorted-data
  project: digits_lightning
  what: The last fifth of class-sorted data is held back, so validation holds classes that training lacks.
  file: project.py
  old: "np.arange(len(rows)) % 5 == 0"
  new: "np.arange(len(rows)) >= 0.8 * len(rows)"
- name: optimizer-misses-the-head
  project: digits_lightning
  what: The optimizer is given the backbone alone, so the head stays random.
  file: project.py
  old: "AdamW(self.parameters(),"
  new: "AdamW(self.backbone.parameters(),"
- name: nll-of-raw-logits
  project: digits_lightning
  what: The negative log-likelihood is given raw logits, so the loss falls without bound.
  file: project.py
  old: "loss = F.cross_entropy(logits, labels)"
  new: "loss = F.nll_loss(logits, labels)"
- name: validation-drops-last-batch
  project: digits_lightning
  what: The validation loader drops its short last batch, so some images are never scored.
  file: project.py
  old: "DataLoader(self.val_set, batch_size=self.batch_size)"
  new: "DataLoader(self.val_set, batch_size=self.batch_size, drop_last=True)"
- name: checkpoint-keeps-worst-accuracy
  project: digits_lightning
  what: The checkpoint callback is left at its default mode, so it keeps the lowest accuracy.
  file: config.yaml
  old: ", mode: max"
  new: ""
- name: automatic-optimization-left-off
  project: digits_lightning
  what: Automatic optimization is off and the step only returns its loss, so nothing trains.
  file: project.py
  old: "        self.save_hyperparameters()\n"
  new: "        self.save_hyperparameters()\n        self.automatic_optimization = False\n"
- name: transfer-hook-normalises-again
  project: digits_lightning
  what: A batch transfer hook normalises images that the dataset has already normalised.
  file: project.py
  old: "    def train_dataloader(self):\n"
  new: "    def on_after_batch_transfer(self, batch, dataloader_idx):\n        return normalize(batch[0]), batch[1]\n\n    def train_dataloader(self):\n"
- name: overfit-batches-left-on
  project: digits_lightning
  what: A debugging option is left in the config, so the run trains on two batches.
  file: config.yaml
  old: "  max_epochs: 10\n"
  new: "  max_epochs: 10\n  overfit_batches: 2\n"

# wing_plain
- name: attention-across-the-batch
  project: wing_plain
  what: The points are moved to the first axis for a batch-first layer, so it attends across wings.
  file: project.py
  old: "self.attention(h, h, h, key_padding_mask=~mask, need_weights=False)[0]"
  new: "self.attention(*3 * [h.transpose(0, 1)], need_weights=False)[0].transpose(0, 1)"
- name: padding-mask-as-float
  project: wing_plain
  what: A float padding mask is added to the attention scores, so padding is favoured in place of hidden.
  file: project.py
  old: "key_padding_mask=~mask"
  new: "key_padding_mask=(~mask).float()"
- name: loss-counts-padding
  project: wing_plain
  what: The loss is averaged over padded points too.
  file: project.py
  old: "squared_error[target[\"mask\"]].mean()"
  new: "squared_error.mean()"
- name: mask-one-too-long
  project: wing_plain
  what: The mask marks the first padded point of each wing as real.
  file: project.py
  old: "< lengths[:, None]"
  new: "<= lengths[:, None]"
- name: points-sampled-without-their-targets
  project: wing_plain
  what: The positions are subsampled at random while the pressures are only cut to length.
  file: project.py
  old: "pressure[keep]"
  new: "pressure[: len(keep)]"
- name: divided-by-the-variance
  project: wing_plain
  what: The pressure is divided by its variance, so the targets are all but zero.
  file: project.py
  old: "(pressure - PRESSURE_MEAN) / PRESSURE_STD"
  new: "(pressure - PRESSURE_MEAN) / PRESSURE_STD**2"
- name: relu-on-signed-output
  project: wing_plain
  what: A final ReLU keeps the model from predicting the negative half of the targets.
  file: project.py
  old: "nn.Linear(width, 1))"
  new: "nn.Linear(width, 1), nn.ReLU())"
- name: angle-of-the-first-wing
  project: wing_plain
  what: A misplaced index conditions every wing on the angle of the first in its batch.
  file: project.py
  old: "self.embed_angle(angle)[:, None]"
  new: "self.embed_angle(angle)[0, None]"
- name: metric-divides-by-padded-length
  project: wing_plain
  what: The validation error of a wing is divided by the padded length, so it depends on its batch.
  file: project.py
  old: ".sum(dim=1) / batch[\"mask\"].sum(dim=1)"
  new: ".mean(dim=1)"
- name: metric-reads-training-split
  project: wing_plain
  what: The error that is logged as validation is measured on the training split.
  file: config.yaml
  old: "dataset_key: val"
  new: "dataset_key: train"

# wing_lightning
- name: pooling-includes-padding
  project: wing_lightning
  what: The global feature is a mean over padded points too.
  file: project.py
  old: "(local * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)"
  new: "local.mean(dim=1)"
- name: mean-and-deviation-swapped
  project: wing_lightning
  what: The result of torch.std_mean is unpacked in the wrong order.
  file: project.py
  old: "value, (std, mean) in"
  new: "value, (mean, std) in"
- name: jitter-accumulates
  project: wing_lightning
  what: The jitter is added to the stored points, so they drift further in every epoch.
  file: project.py
  old: "position = position + self.jitter"
  new: "position += self.jitter"
- name: collate-sorts-one-field
  project: wing_lightning
  what: The point clouds are sorted by length while the angles, pressures and masks keep their order.
  file: project.py
  old: "pad_sequence(positions, batch_first=True)"
  new: "pad_sequence(sorted(positions, key=len, reverse=True), batch_first=True)"
- name: plateau-watches-wrong-direction
  project: wing_lightning
  what: The plateau scheduler waits for the error to rise, so it cuts the rate while training improves.
  file: project.py
  old: "mode=\"min\""
  new: "mode=\"max\""
- name: validation-outputs-never-cleared
  project: wing_lightning
  what: The list of validation errors is never emptied, so the metric includes all earlier epochs.
  file: project.py
  old: "        self.val_errors.clear()\n"
  new: ""
- name: losses-kept-with-their-graphs
  project: wing_lightning
  what: Every training loss is stored without detaching it, so memory grows with each step.
  file: project.py
  old: "        return loss\n"
  new: "        self.history = [*getattr(self, \"history\", []), loss]\n        return loss\n"
- name: validation-in-train-mode
  project: wing_lightning
  what: The validation step switches the module to training mode, so dropout is on while it is scored.
  file: project.py
  old: "        self.val_errors.append("
  new: "        self.train()\n        self.val_errors.append("
- name: early-stopping-wrong-direction
  project: wing_lightning
  what: Early stopping waits for the error to rise, so it ends a run that is improving.
  file: config.yaml
  old: "mode: min"
  new: "mode: max"
- name: one-batch-per-epoch
  project: wing_lightning
  what: The integer 1 in place of 1.0 limits every epoch to one batch.
  file: config.yaml
  old: "  max_epochs: 20\n"
  new: "  max_epochs: 20\n  limit_train_batches: 1\n"

# molecules_plain
- name: edges-not-offset
  project: molecules_plain
  what: The edge indices are concatenated without offsets, so all edges join the first atoms of the batch.
  file: project.py
  old: "sample[\"edges\"] + start for sample, start in zip(samples, starts, strict=True)"
  new: "sample[\"edges\"] for sample in samples"
- name: forces-without-create-graph
  project: molecules_plain
  what: The forces are taken without create_graph, so the force loss trains nothing.
  file: project.py
  old: "create_graph=self.training, "
  new: ""
- name: forces-of-the-mean-energy
  project: molecules_plain
  what: The forces are the gradient of the mean energy, so they shrink with the batch size.
  file: project.py
  old: "grad(energy.sum(),"
  new: "grad(energy.mean(),"
- name: force-has-wrong-sign
  project: molecules_plain
  what: The force is the gradient of the energy in place of its negative, so the two losses conflict.
  file: project.py
  old: "\"force\": -gradient"
  new: "\"force\": gradient"
- name: forces-not-rotated
  project: molecules_plain
  what: The augmentation rotates the positions and leaves the forces.
  file: project.py
  old: "position, force = position @ rotation, force @ rotation"
  new: "position = position @ rotation"
- name: graph-index-tiled
  project: molecules_plain
  what: Atoms are dealt to the clusters in turn, so each energy sums atoms of other clusters.
  file: project.py
  old: "torch.arange(len(samples)).repeat_interleave(counts)"
  new: "torch.arange(int(counts.sum())) % len(samples)"
- name: random-centres-not-saved
  project: molecules_plain
  what: The basis centres are random and not a buffer, so a reloaded model predicts something else.
  file: project.py
  old: "self.register_buffer(\"centres\", torch.linspace(0.8, 2.8, 12))"
  new: "self.centres = 0.8 + 2 * torch.rand(12)"
- name: warm-up-longer-than-the-run
  project: molecules_plain
  what: The warm-up was copied from a far longer run, so the rate never nears its peak.
  file: config.yaml
  old: "warmup_steps: 20"
  new: "warmup_steps: 10000"

# molecules_lightning
- name: loss-term-as-a-number
  project: molecules_lightning
  what: The force loss is added as a Python number, so the force head gets no gradient.
  file: project.py
  old: "force_weight * force_loss}"
  new: "force_weight * force_loss.item()}"
- name: average-updated-in-unknown-hook
  project: molecules_lightning
  what: The average is updated in a hook that Lightning never calls, so validation scores the initial weights.
  file: project.py
  old: "def on_train_batch_end("
  new: "def on_training_batch_end("
- name: average-overwrites-the-model
  project: molecules_lightning
  what: The averaging runs the wrong way, so it pulls the trained weights back to their initial values.
  file: project.py
  old: "average.lerp_(current,"
  new: "current.lerp_(average,"
- name: cosine-stepped-per-batch
  project: molecules_lightning
  what: A cosine schedule sized in epochs is stepped on every batch, so the rate swings up and down.
  file: project.py
  old: "\"interval\": \"epoch\""
  new: "\"interval\": \"step\""
- name: logged-with-wrong-batch-size
  project: molecules_lightning
  what: The number of keys of the batch is logged as its size, so the short last batch counts as a full one.
  file: project.py
  old: "batch[\"energy\"]), batch_size=len(energy))"
  new: "batch[\"energy\"]), batch_size=len(batch))"
- name: distance-over-all-pairs
  project: molecules_lightning
  what: The norm runs over the edges in place of the coordinates, so all pairs of a batch share one distance.
  file: project.py
  old: "offset.norm(dim=1, keepdim=True)"
  new: "offset.norm(keepdim=True).expand(len(offset), 1)"
- name: generator-seeded-for-each-sample
  project: molecules_lightning
  what: Every cluster is drawn from a freshly seeded generator, so a split holds copies of one cluster.
  file: project.py
  old: "simulate(generator) for"
  new: "simulate(generator.manual_seed(seed)) for"
- name: validation-step-misnamed
  project: molecules_lightning
  what: The validation step has a name that Lightning does not know, so validation never runs.
  file: project.py
  old: "def validation_step("
  new: "def val_step("
- name: scheduler-stepped-twice
  project: molecules_lightning
  what: A hook steps the scheduler that Lightning steps too, so the cosine climbs back to its peak.
  file: project.py
  old: "    def configure_optimizers(self):\n"
  new: "    def on_train_epoch_end(self):\n        self.lr_schedulers().step()\n\n    def configure_optimizers(self):\n"

# tokens_plain
- name: attention-sees-the-future
  project: tokens_plain
  what: The attention is not causal, so each position can read the token that it must predict.
  file: project.py
  old: ", is_causal=True"
  new: ""
- name: labels-not-shifted
  project: tokens_plain
  what: The labels are the inputs themselves, so the model learns to copy.
  file: project.py
  old: "\"labels\": sentence[1:]"
  new: "\"labels\": sentence[:-1]"
- name: labels-padded-with-a-token
  project: tokens_plain
  what: The labels are padded with a value that the loss does not ignore.
  file: project.py
  old: "padding_value=IGNORE"
  new: "padding_value=PAD"
- name: heads-merged-without-transpose
  project: tokens_plain
  what: The heads are reshaped without moving their axis back, which mixes positions.
  file: project.py
  old: "attended.transpose(1, 2).reshape("
  new: "attended.reshape("
- name: logits-reshaped-for-the-loss
  project: tokens_plain
  what: The logits are reshaped in place of transposed, which scrambles classes and positions.
  file: project.py
  old: "logits.transpose(1, 2)"
  new: "logits.reshape(len(logits), VOCABULARY, -1)"
- name: positions-indexed-by-batch
  project: tokens_plain
  what: The position embedding is indexed by the row in the batch, and not by the place in the sentence.
  file: project.py
  old: "torch.arange(tokens.shape[1], device=tokens.device)"
  new: "torch.arange(tokens.shape[0], device=tokens.device)[:, None]"
- name: norm-built-in-forward
  project: tokens_plain
  what: A new layer norm is made on every call, and the registered one is never used.
  file: project.py
  old: "self.mlp(self.mlp_norm(x))"
  new: "self.mlp(nn.LayerNorm(width)(x))"
- name: epsilon-lacks-its-minus
  project: tokens_plain
  what: Adam's epsilon is 1e8, so the updates vanish and only the weight decay acts.
  file: config.yaml
  old: "eps: 1.0e-8"
  new: "eps: 1.0e+8"

# segmentation_lightning
- name: mask-not-flipped
  project: segmentation_lightning
  what: The augmentation flips the image and leaves its mask.
  file: project.py
  old: "image, mask = image.flip(-1), mask.flip(-1)"
  new: "image = image.flip(-1)"
- name: channels-moved-by-reshape
  project: segmentation_lightning
  what: The image is reshaped in place of permuted, which scrambles colours and pixels.
  file: project.py
  old: "image.permute(2, 0, 1) / 255"
  new: "image.reshape(3, SIDE, SIDE) / 255"
- name: pixels-not-scaled
  project: segmentation_lightning
  what: The pixels are not divided by 255, so the augmentation clamps training images to white.
  file: project.py
  old: "image.permute(2, 0, 1) / 255"
  new: "image.permute(2, 0, 1).float()"
- name: dice-is-minimised
  project: segmentation_lightning
  what: The Dice score itself is added to the loss, so overlap is punished.
  file: project.py
  old: "return 1 - dice.mean()"
  new: "return dice.mean()"
- name: softmax-over-the-width
  project: segmentation_lightning
  what: The Dice loss takes its softmax over the last axis, which is not the classes.
  file: project.py
  old: "logits.softmax(dim=1)"
  new: "logits.softmax(dim=-1)"
- name: dice-of-hard-predictions
  project: segmentation_lightning
  what: The Dice loss is computed from thresholded predictions, so it has no gradient.
  file: project.py
  old: "logits.softmax(dim=1) * labelled"
  new: "(logits.softmax(dim=1) > 0.5).float() * labelled"
- name: schedule-factor-includes-the-rate
  project: segmentation_lightning
  what: The schedule returns a rate where a factor is expected, so the rate is applied twice.
  file: project.py
  old: "lambda step: max("
  new: "lambda step: lr * max("
- name: schedule-sized-in-epochs
  project: segmentation_lightning
  what: A schedule that is stepped per update is sized in epochs, so the rate is zero for most of the run.
  file: project.py
  old: "self.trainer.estimated_stepping_batches"
  new: "self.trainer.max_epochs"
- name: zero-grad-defeats-accumulation
  project: segmentation_lightning
  what: The training step clears the gradients itself, so only the last of the accumulated batches counts.
  file: project.py
  old: "        logits = self(image)\n"
  new: "        self.zero_grad()\n        logits = self(image)\n"
- name: batch-norm-left-in-eval-mode
  project: segmentation_lightning
  what: The encoder is put in eval mode when it is built, and Lightning keeps it so, with untrained batch statistics.
  file: project.py
  old: "conv(width, 2 * width)])"
  new: "conv(width, 2 * width)]).eval()"
- name: batch-scores-logged-in-place-of-metric
  project: segmentation_lightning
  what: The score of each batch is logged in place of the metric, so the result depends on the batching.
  file: project.py
  old: "self.val_iou.update(self(image).argmax(dim=1), mask)\n        self.log(\"val_iou\", self.val_iou)"
  new: "self.log(\"val_iou\", self.val_iou(self(image).argmax(dim=1), mask))"
- name: transfer-hook-augments-validation
  project: segmentation_lightning
  what: A batch transfer hook adds noise without asking whether the trainer is training.
  file: project.py
  old: "    def validation_step("
  new: "    def on_after_batch_transfer(self, batch, dataloader_idx):\n        return batch[0] + 0.3 * torch.randn_like(batch[0]), batch[1]\n\n    def validation_step("
- name: backward-called-by-hand-too
  project: segmentation_lightning
  what: The step runs its own backward pass before Lightning's, so every second batch counts three times.
  file: project.py
  old: "        return loss\n"
  new: "        loss.backward(retain_graph=True)\n        return loss\n"
