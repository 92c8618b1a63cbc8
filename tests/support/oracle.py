"""One training step the slow and obvious way: plain rows, whole logits, one episode at a time, torch's own AdamW."""

import io
import statistics

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from rljob.core.episode import ENGINE_LOGPROBS, LOSS_MASK, ROOT, SAMPLING_MASK
from rljob.core.recipe import recipe_of
from rljob.models.delta_rule import use_torch_functions
from rljob.models.families import sees_images
from rljob.models.loading import empty_model
from rljob.models.lora import add_adapter, from_peft, initial_adapter, to_peft
from rljob.models.resolve import load_config


class Oracle:
    def __init__(self, spec):
        self.spec, self.recipe = spec, recipe_of(spec)
        self.policy, self.critic = _load(spec.model, spec.trains_tower), _load(spec.model).base_model
        self.reference = _load((spec.reference and spec.reference.model) or spec.model)
        self.teacher = _load(spec.teacher.model) if spec.teacher else None
        self.processor = (
            AutoProcessor.from_pretrained(spec.model.name) if sees_images(load_config(spec.model)) else None
        )
        self.value = torch.nn.Linear(self.policy.config.get_text_config().hidden_size, 1)
        for parameter in self.value.parameters():
            torch.nn.init.zeros_(parameter)
        self.parameters = {
            "policy": dict(self.policy.named_parameters()),
            "critic": dict(self.critic.named_parameters("model")) | dict(self.value.named_parameters("value")),
        }
        for role, named in self.parameters.items():
            self.parameters[role] = {name: each for name, each in named.items() if each.requires_grad}
        if spec.model.lora:
            self.parameters["policy"] = _add_peft_adapter(self.policy, spec)
        rates = {"policy": spec.training.learning_rate, "critic": spec.critic.learning_rate if spec.critic else 1e-5}
        settings = spec.training.optimizer
        self.optimizers = {
            role: torch.optim.AdamW(named.values(), rates[role], settings.betas, weight_decay=settings.weight_decay)
            for role, named in self.parameters.items()
        }

    def momentum(self, role="policy"):
        state = self.optimizers[role].state  # which has nothing of what is never used, as a tower's last layer may be
        found = {name: state[each].get("exp_avg", 0 * each.data) for name, each in self.parameters[role].items()}
        return from_peft(found, self.spec.model.lora) if self.spec.model.lora and role == "policy" else found

    def step(self, groups):
        self.reward_range = np.ptp([episode.reward for group in groups for episode in group.episodes])
        with torch.no_grad():
            rows = [[self._row(group, episode) for episode in self._in_loss(group)] for group in groups]
        everything = [row for group in rows for row in group]
        if self.recipe.advantage.whiten:
            pooled = torch.cat([row["advantages"] for row in everything])
            for row in everything:
                row["advantages"] = (row["advantages"] - pooled.mean()) / pooled.std()
        for row in everything if self.teacher else ():
            with torch.no_grad():
                row["advantages"] -= self.spec.teacher.weight * (row["old"] - self._scores(self.teacher, row)[0])
        parts = np.array_split(np.arange(len(rows)), self.recipe.updates)
        updates = [self._update([rows[index] for index in part if rows[index]]) for part in parts * self.recipe.passes]
        return {name: statistics.mean(update[name] for update in updates) for name in updates[0]} | {
            "entropy/avg": torch.cat([row["entropy"] for row in everything]).mean().item(),
            "logprob_gap/avg": torch.cat([(row["old"] - row["engine"]).abs() for row in everything]).mean().item(),
            "tokens/trained": sum(len(row["old"]) for row in everything),
        }

    def _in_loss(self, group):
        masks = self.recipe.loss.mask_cut_off
        return [each for each in group.episodes if not (masks and each.stop_reason.startswith("max_new"))]

    def _correction(self, row, logprobs):
        settings, weights = self.recipe.loss, (row["old"] - row["engine"]).exp()
        correction = {"token": weights, "sequence": weights.prod().expand_as(weights)}.get(settings.importance_level)
        correction = torch.ones_like(weights) if correction is None else correction.clamp(max=settings.importance_cap)
        if band := settings.token_mask:
            correction = correction * (band.low <= weights) * (weights <= band.high)
        if band := settings.sequence_mask:
            values = {"product": weights.prod(), "geometricMean": weights.prod() ** (1 / len(weights))}
            value = values.get(band.statistic, (weights - 1 - weights.log()).mean())
            correction = correction * (band.low <= value <= band.high)
        if settings.off_policy_mask and (row["engine"] - logprobs).mean() > settings.off_policy_mask:
            correction = correction * (row["advantages"] >= 0)
        return correction

    def _row(self, group, episode):
        """One plain row for each node: the prompt, the node's ancestors and itself. Only its own tokens are scored."""
        lines = []
        for node in episode.nodes:
            before = [*group.prompt_tokens, *_ancestors(episode, node, lambda each: each.tokens)]
            places = torch.tensor(np.flatnonzero(node.columns[LOSS_MASK])) + len(before)
            tokens, pixels = with_pixels([*before, *node.tokens], group.images, self.processor, self.policy.config)
            lines.append((tokens, places, pixels))
        places = np.flatnonzero(episode.column(LOSS_MASK))
        row = {"lines": lines, "engine": torch.tensor(episode.column(ENGINE_LOGPROBS)[places])}
        if SAMPLING_MASK in episode.nodes[0].columns:
            row["kept"] = [np.frombuffer(each, np.int32).tolist() for each in episode.column(SAMPLING_MASK)[places]]
        row["old"], row["reference"] = (self._scores(model, row)[0] for model in (self.policy, self.reference))
        row["values"] = self._values(row) if self.recipe.has_critic else torch.zeros(len(places))

        rewards = torch.zeros(len(places))
        rewards[-1] = self._outcome(group, episode)
        if self.recipe.kl.placement == "reward":
            rewards -= self.recipe.kl.coefficient * (row["old"] - row["reference"])
        discount, values = self.recipe.advantage.discount, [*row["values"], 0]
        decay = discount * (self.recipe.advantage.gae_lambda if self.recipe.has_critic else 1)
        deltas = [rewards[t] + discount * values[t + 1] - values[t] for t in range(len(places))]
        sums = [sum(decay**ahead * delta for ahead, delta in enumerate(deltas[t:])) for t in range(len(places))]
        row["advantages"] = torch.tensor(sums)
        row["returns"] = row["advantages"] + row["values"]
        return row

    def _outcome(self, group, episode):
        own, rewards = self._reward(episode), [self._reward(each) for each in group.episodes]
        if len(rewards) == 1:
            return own
        others = [self._reward(each) for each in group.episodes if each is not episode]
        return {
            "grpo": (own - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6),
            "drgrpo": own - statistics.mean(rewards),
            "rloo": own - statistics.mean(others),
        }.get(self.recipe.advantage.type, own)

    def _reward(self, episode):
        if not self.recipe.length_penalty:
            return episode.reward
        masks = [
            [*_ancestors(episode, node, lambda each: each.columns[LOSS_MASK]), *node.columns[LOSS_MASK]]
            for node in episode.nodes
        ]
        longest = max(len(run) for mask in masks for run in "".join("x" if each else " " for each in mask).split())
        limit = self.spec.rollout.max_new_tokens
        buffer = self.recipe.length_penalty.buffer_tokens or limit // 5
        factor = self.recipe.length_penalty.factor or self.reward_range / 2
        return episode.reward - factor * np.clip((longest - (limit - buffer)) / buffer, 0, 1)

    def _scores(self, model, row):
        logits, targets, routers = [], [], []
        for tokens, places, pixels in row["lines"]:
            output = model(tokens[None], **{"output_router_logits": True} if _is_mixture(model) else {}, **pixels)
            logits.append(output.logits[0, places - 1] / self.spec.rollout.temperature)
            targets.append(tokens[places])
            routers.append([layer[places - 1] for layer in getattr(output, "router_logits", None) or ()])
        distribution = torch.distributions.Categorical(logits=torch.cat(logits))
        layers = [torch.cat(layer) for layer in zip(*routers, strict=True)]
        logprobs = distribution.log_prob(torch.cat(targets))
        if "kept" in row:
            each = zip(torch.cat(logits), torch.cat(targets).tolist(), row["kept"], strict=True)
            logprobs = torch.stack([own[kept].log_softmax(0)[kept.index(target)] for own, target, kept in each])
        return logprobs, distribution.entropy(), layers

    def _values(self, row):
        hidden = [
            self.critic(tokens[None], **pixels).last_hidden_state[0, places - 1]
            for tokens, places, pixels in row["lines"]
        ]
        return self.value(torch.cat(hidden))[:, 0]

    def _update(self, rows):
        roles = {"policy": ("", self._policy_loss)}
        if self.recipe.has_critic:
            roles["critic"] = ("critic/", self._critic_loss)
        stats = {}
        for role, (prefix, loss_of) in roles.items():
            loss = self._normalized([[loss_of(row) for row in group] for group in rows])
            loss.backward()
            limit = self.spec.training.optimizer.max_grad_norm or torch.inf
            norm = torch.nn.utils.clip_grad_norm_(self.parameters[role].values(), limit)
            self.optimizers[role].step()
            self.optimizers[role].zero_grad()
            stats |= {f"{prefix}loss": loss.item(), f"{prefix}grad_norm": norm.item()}
        return stats

    def _normalized(self, groups):
        episodes = [losses for group in groups for losses in group]
        return {
            "token": torch.cat(episodes).mean(),
            "episode": torch.stack([losses.mean() for losses in episodes]).mean(),
            "group": torch.stack([torch.cat(group).mean() for group in groups]).mean(),
            "constant": torch.cat(episodes).sum() / len(episodes) / self.spec.rollout.max_new_tokens,
        }[self.recipe.loss.normalization]

    def _policy_loss(self, row):
        settings, advantages = self.recipe.loss, row["advantages"]
        logprobs, entropy, routers = self._scores(self.policy, row)
        row.setdefault("entropy", entropy.detach())
        ratio = (logprobs - row["old"]).mean().exp() if settings.type == "gspo" else (logprobs - row["old"]).exp()
        weight = self._correction(row, logprobs)
        if settings.type == "gspo":  # the paper's token-level form
            ratio = ratio.detach() * logprobs.exp() / logprobs.exp().detach()
        clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
        if settings.type == "cispo":
            loss = -clipped.detach() * advantages * logprobs
        else:
            loss = -torch.minimum(ratio * advantages, clipped * advantages)
        loss = weight * loss - settings.entropy_bonus * entropy
        if self.recipe.kl.placement == "loss":
            odds = (row["reference"] - logprobs).exp()
            loss = loss + self.recipe.kl.coefficient * (odds - odds.log() - 1).clamp(max=10)
        if weight := self.spec.model.config_overrides.get("router_aux_loss_coef"):
            loss = loss + weight * self._load_balancing_loss(routers)
        return loss

    def _load_balancing_loss(self, layers):
        """transformers' own balancing loss, over one episode's sampled tokens, a layer at a time."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func as balance

        top = self.policy.config.num_experts_per_tok
        return sum(balance((logits,), logits.shape[-1], top) for logits in layers) / len(layers)

    def _critic_loss(self, row):
        values, clip = self._values(row), self.spec.critic.value_clip if self.spec.critic else 0.2
        clipped = row["values"] + (values - row["values"]).clamp(-clip, clip)
        return torch.maximum((values - row["returns"]) ** 2, (clipped - row["returns"]) ** 2) / 2


def with_pixels(tokens, images, processor, config):
    """A row with the model's own placeholders, and what else its processor gives the model for the row's images."""
    tokens = torch.tensor(tokens).long()
    ids = tokens[tokens < 0].tolist()
    files = []
    while ids:
        files.append(images[ids[0]].file)
        del ids[: images[ids[0]].placeholders]
    if not files:
        return tokens, {}
    pictures = [Image.open(io.BytesIO(file)) for file in files]
    inputs = processor(text=[processor.image_token * len(files)], images=[pictures], return_tensors="pt")
    pixels = {name: each for name, each in inputs.items() if name.startswith(("pixel", "image"))}
    pixels |= {name: (tokens < 0).long()[None] for name in inputs if name.endswith("token_type_ids")}
    return tokens.where(tokens >= 0, config.image_token_id), pixels


def _ancestors(episode, node, values_of):
    if node.parent == ROOT:
        return []
    parent = episode.nodes[node.parent]
    return [*_ancestors(episode, parent, values_of), *values_of(parent)]


def _load(source, trains_tower=False):
    kind = AutoModelForImageTextToText if sees_images(load_config(source)) else AutoModelForCausalLM
    model = kind.from_pretrained(source.name, attn_implementation="eager", dtype=torch.float32)
    use_torch_functions(model)
    for name, parameter in model.named_parameters():
        is_tower = any(word in name for word in ("vision", "visual", "connector", "projector"))
        parameter.requires_grad_(trains_tower or not is_tower)
    return model


def _add_peft_adapter(model, spec):
    """peft's own layers, starting from the trainer's random numbers. Returns their parameters."""
    from peft import LoraConfig, inject_adapter_in_model

    lora, ours = spec.model.lora, empty_model(spec.model, torch.float32)
    layers = "all-linear" if lora.target_modules is None else lora.target_modules
    targets = {"target_modules": layers, "target_parameters": lora.target_parameters}
    inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, **targets), model)
    named = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    add_adapter(ours, lora)
    for name, values in to_peft(dict(initial_adapter(ours, spec.training.seed))).items():
        named[name].data = values
    return named


def _is_mixture(model):
    return hasattr(model.config, "router_aux_loss_coef")
