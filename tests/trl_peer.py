"""Real TRL's trainers, made to learn from given groups."""

from dataclasses import replace

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset

from policy.base.episodes import Segment
from tests.tiny import EOS, make_tokenizer, random_groups, reference_logprobs, reference_model

REWARDS = (1, 0, 0, 0.5), (2, 2, 2, 2), (0, None, 1, 1), (3, -1, 0.5, 0)
LONGEST = 14


def on_policy_groups(folder):
    """Every other answer is cut off, and the rest end with the end-of-sequence token."""
    model, groups = reference_model(folder), []
    for group in random_groups(0, REWARDS):
        episodes = []
        for index, episode in enumerate(group.episodes):
            tokens = (*(max(token, 4) for token in episode.tokens[:-1]), 9 if index % 2 else EOS)
            logprobs = tuple(reference_logprobs(model, group.prompt.tokens, tokens, 0.7).tolist())
            episodes.append(
                replace(episode, tokens=tokens, logprobs=logprobs, finish="length" if index % 2 else "stop")
            )
        groups.append(replace(group, episodes=tuple(episodes)))
    return groups


def tool_groups(folder):
    """Returns the same episodes with up to two results in each. The third of each group has a prompt of its own."""
    model, rng, groups = reference_model(folder), np.random.default_rng(0), []
    for group in on_policy_groups(folder):
        episodes = []
        for index, episode in enumerate(group.episodes):
            own = replace(group.prompt, tokens=(*group.prompt.tokens[:-2], 40)) if index == 2 else None
            length = len(episode.tokens)
            results = min(2, (length - 1) // 2)
            cuts = np.sort(rng.choice(np.arange(1, length), 2 * results, replace=False))
            lengths = np.diff([0, *cuts, length]).tolist()
            segments = tuple(Segment(size, None if position % 2 else 0) for position, size in enumerate(lengths))
            episode = replace(episode, segments=segments, prompt=own)
            logprobs = reference_logprobs(model, (own or group.prompt).tokens, episode.tokens, 0.7)
            episodes.append(replace(episode, logprobs=tuple(logprobs.detach().numpy() * tool_mask(episode))))
        groups.append(replace(group, episodes=tuple(episodes)))
    return groups


def tool_mask(episode):
    """Returns TRL's mask, which is 1 for each token that the model sampled."""
    return [int(segment.version is not None) for segment in episode.segments for _ in range(segment.length)]


def train_trl(folder, groups, output, kind="GRPO", **settings):
    """The loss and the gradient of each update, and the last weights."""
    episodes = [episode for group in groups for episode in group.episodes]
    prompts = [list(group.prompt_of(episode).tokens) for group in groups for episode in group.episodes]
    answers, gradients = [list(episode.tokens) for episode in episodes], []
    masks = [tool_mask(episode) for episode in episodes]
    has_results = not all(map(all, masks))

    class Given(getattr(trl, f"{kind}Trainer")):
        def _tokenize_prompts(self, *arguments, **keywords):
            return prompts, *super()._tokenize_prompts(*arguments, **keywords)[1:]

        def _generate_single_turn(self, *arguments, **keywords):
            return answers if kind == "RLOO" else (answers, None, None)

        def _get_per_token_logps_and_entropies(self, model, tokens, is_real, width, *arguments, **keywords):
            logprobs, *rest = super()._get_per_token_logps_and_entropies(
                model, tokens, is_real, width, *arguments, **keywords
            )
            # RLOOTrainer has no tool_mask. Its loss sums each row's logprobs, so zeros leave the results out.
            if kind == "RLOO" and has_results:
                rows = [
                    row[real == 1].tolist() for row, real in zip(tokens[:, -width:], is_real[:, -width:], strict=True)
                ]
                logprobs = logprobs * torch.tensor([(masks[answers.index(row)] + [0] * width)[:width] for row in rows])
            return logprobs, *rest

    def play(*_):
        """GRPOTrainer takes `env_mask` as its `tool_mask`."""
        return {"prompt_ids": prompts, "completion_ids": answers, "logprobs": None, "env_mask": masks}

    class Notes(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: value.grad.numpy().copy() for name, value in model.named_parameters()})

    def given(**_):
        return [episode.reward for episode in episodes]

    fixed = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False}
    fixed |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    torch.manual_seed(0)
    trainer = Given(
        model=str(folder),
        reward_funcs=given,
        args=getattr(trl, f"{kind}Config")(str(output), **settings | fixed),
        train_dataset=Dataset.from_list([{"prompt": "q"}] * len(groups)),
        processing_class=make_tokenizer(),
        callbacks=[Notes()],
        **{"rollout_func": play} if kind == "GRPO" and has_results else {},
    )
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return losses, gradients, {name: value.detach().numpy() for name, value in trainer.model.named_parameters()}
