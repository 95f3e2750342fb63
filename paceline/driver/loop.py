"""The one loop: collect, learn, publish, and now and then save and evaluate.

Sampling runs beside it: the dispatcher starts each ticket as soon as `rl.max_lag` allows.
"""

from actors.pipeline import Pipeline
from paceline.driver.best import BestKeeper
from paceline.driver.recorder import Recorder
from paceline.driver.saving import Saver
from paceline.driver.self_scaling import SelfScaling
from paceline.settings.config import Config
from policy.base.metric_names import Metric


async def run_loop(
    config: Config,
    pipeline: Pipeline,
    recorder: Recorder,
    saver: Saver,
    best: BestKeeper,
    scaling: SelfScaling,
    held_out: int,
) -> None:
    """Trains from the learner's version to `config.steps`. `held_out` is the number of prompts to evaluate on."""
    dispatcher, learner = pipeline.dispatcher, pipeline.learner

    async def evaluate_if_due(version: int) -> None:
        is_due = version in (0, config.steps) or (config.eval.every and version % config.eval.every == 0)
        if held_out and is_due and (not recorder.has_evaluation(version) or best.has_missed(version)):
            with recorder.evaluating(version):
                row = await recorder.evaluation(version, await dispatcher.evaluate(held_out))
                await best.after_evaluation(row)

    recorder.begin_step()
    await evaluate_if_due(learner.version)

    for step in range(learner.version + 1, config.steps + 1):
        if step in config.trace_steps:
            await pipeline.tracer.start()
        collected = await dispatcher.collect(step)
        recorder.reward_watch.check_batch(collected.groups)
        await saver.wait_for_copy()
        await best.before_learning(collected.groups)
        with recorder.timing(Metric.LEARN_TIME):
            update = await learner.learn(collected.groups)
        with recorder.timing(Metric.SYNC_TIME):
            await dispatcher.publish(step)
        recorder.synced(pipeline.publisher.costliest_load)
        await recorder.step(step, collected, update, len(pipeline.publisher.samplers), pipeline.team.chips_held)
        if step in config.trace_steps:
            await recorder.traces(step, await pipeline.tracer.finish())
        recorder.divergence.check()
        saver.after_step(step, is_last=step == config.steps)
        scaling.after_step(step, recorder.step_s, collected, pipeline)
        await evaluate_if_due(step)

    pipeline.stop.check_after_last_step()
    recorder.divergence.check_before_export()
    pipeline.team.keep_only_the_learners_chips()
    await saver.wait_for_copy()
    await recorder.mark(exported=None)
    await learner.export(recorder.model_folder)
    await saver.finish()
    await saver.remove_surplus(has_finished=True)
    await recorder.mark(exported=config.steps)
