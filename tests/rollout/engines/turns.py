"""Drives a real sampler through conversations, with made-up replies between the turns."""

from collections import deque

import numpy as np

from policy.base.episodes import Group, Prompt
from rollout.environments.transcript import Transcript
from rollout.setup import Order, Sampling, Turn


def converse(sampler, prompts, group_size, turns, budget, reply_tokens=9, after_turn=lambda count: None, wait=3):
    """Returns a group for each prompt. A reply comes once `wait` other turns have ended, or nothing else is left.

    `after_turn` is called with the number of turns that have ended so far.
    """
    transcripts = {
        (ticket, index): Transcript(Prompt(prompt, "", ""), has_tools=False)
        for ticket, prompt in enumerate(prompts)
        for index in range(group_size)
    }
    finishes, waiting, running, count = {}, deque(transcripts), 0, 0
    while len(finishes) < len(transcripts):
        while waiting and (len(waiting) > wait or not running or not count):
            key = waiting.popleft()
            transcript = transcripts[key]
            turn = Turn(str(key), transcript.tokens)
            sampler.add(Order(key[0], transcript.prompt, 1, Sampling(budget, 0.7), key, turn))
            running += 1
        for order, group in sampler.step():
            transcript, (episode,) = transcripts[order.seed], group.episodes
            transcript.add_turn(episode, "")
            running, count = running - 1, count + 1
            if transcript.turns == turns or len(transcript.tokens) + reply_tokens >= budget:
                finishes[order.seed] = episode.finish
                sampler.forget(order.turn.conversation)
            else:
                reply = np.random.default_rng([*order.seed, transcript.turns]).integers(4, 100, reply_tokens)
                transcript.add_replies(tuple(reply.tolist()), [])
                waiting.append(order.seed)
            after_turn(count)
    episodes = {key: transcript.as_episode(finishes[key]) for key, transcript in transcripts.items()}
    return [
        Group(ticket, Prompt(prompt, "", ""), tuple(episodes[ticket, index] for index in range(group_size)))
        for ticket, prompt in enumerate(prompts)
    ]
