"""Lists every key of verl's `ppo_trainer` config as of version 0.10, and some older ones, with their defaults.

A key that ends in `.*` stands for all keys below it that have no rule of their own.
"""

from paceline.importers.table import Rule, Table, computed, copied, harmless_at, no_effect, refused, unsupported

MODEL = "actor_rollout_ref.model."
ACTOR = "actor_rollout_ref.actor."
OPTIM = "actor_rollout_ref.actor.optim."
ROLLOUT = "actor_rollout_ref.rollout."
VALIDATION = "actor_rollout_ref.rollout.val_kwargs."
FUNCTION = "reward.custom_reward_function."
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg."
FILTER = "algorithm.filter_groups."
CORRECTION = "algorithm.rollout_correction."
DISTILLATION = "distillation.distillation_loss."
TEACHER = "distillation.teacher_models.teacher_model.model_path"

MAPPINGS = ("data.apply_chat_template_kwargs", FUNCTION + "reward_kwargs")
"""The entries of these keys are the user's own, and are carried over together."""
RENAMED = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "sandbox_fusion": "reward.sandbox_fusion",
    ACTOR + "model_engine": "model_engine",
}
"""Maps each older key, or group of keys, to its present name."""

ALWAYS_CORRECTED = "Importance sampling always corrects for the sampler's logprobs, token by token, with a cap of 2"
SIZED_BY_PLAN = "Episodes are packed, and the plan chooses micro-batches, remat and sharding"
UNUSED_OPTION = "It belongs to an option that is refused"
PLAIN_LORA = "paceline trains only plain LoRA, as `lora_rank` and `target_modules` set it"
ONLY_ADAMW = "The optimizer is AdamW, and its schedules take no other options"
NO_CHECKPOINTS = "verl's checkpoints are not read. To start from one, merge it into a folder for `model.weights`"
OWN_CONFIG = "The model is that of its own `config.json` and tokenizer. For the same job, name an edited copy"


def _under(prefix: str, rules: Table) -> Table:
    return {prefix + key: rule for key, rule in rules.items()}


def _each(keys: str, default: object) -> dict[str, object]:
    """Gives one default to keys that have dots, and so cannot be keyword arguments."""
    return dict.fromkeys(keys.split(), default)


TRANSLATED: Table = (
    _under(MODEL, copied(path=(str, "model.name"), custom_chat_template=(str, "data.chat_template")))
    | _under(
        MODEL,
        computed(
            "`model.lora_rank`, `lora_alpha` and `lora_targets`",
            lora_rank=0,
            lora_alpha=16.0,
            target_modules=None,
        ),
    )
    | _under(
        "data.",
        computed("`data.train` and `data.eval`", train_files=None, val_files=None)
        | computed("`data.max_rows` and `eval.prompts`", train_max_samples=-1, val_max_samples=-1)
        | copied(
            prompt_key=("prompt", "data.prompt_column"),
            apply_chat_template_kwargs=(None, "data.chat_template_kwargs"),
            seed=(int, "seed"),
            max_prompt_length=(512, "data.max_prompt_tokens"),
            max_response_length=(512, "rollout.max_new_tokens"),
            train_batch_size=(1024, "rl.prompts_per_step"),
        ),
    )
    | _under(
        ROLLOUT,
        copied(response_length=(int, "rollout.max_new_tokens"), temperature=(1.0, "rollout.temperature"))
        | computed("`rl.group_size`", n=1),
    )
    | _under(
        "algorithm.",
        computed(
            "`rl.baseline` and `rl.advantage_scaling`, for `grpo` and `rloo`. Others are refused, `gae` too",
            adv_estimator="gae",
            norm_adv_by_std_in_grpo=True,
        ),
    )
    | _under(FILTER, computed("`rl.max_draws`", enable=False, metric=str, max_num_gen_batches=0))
    | _under("data.", computed("`rl.max_draws`", gen_batch_size=int))
    | _under(
        ACTOR,
        computed("`rl.mini_batches`", ppo_mini_batch_size=256)
        | copied(ppo_epochs=(1, "rl.passes"))
        | computed(
            "`rl.ratio_level` and `rl.clipping`, for `vanilla`, `gspo` and `cispo`. Others are refused",
            **_each("policy_loss.loss_mode", "vanilla"),
        )
        | computed("`rl.clip_low` and `rl.clip_high`", clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.2)
        | computed("`rl.dual_clip`", clip_ratio_c=3.0)
        | computed("`rl.aggregation`", loss_agg_mode="token-mean", loss_scale_factor=float)
        | computed(
            "`rl.kl_weight` and `rl.kl_times_ratio`", use_kl_loss=False, kl_loss_coef=0.001, kl_loss_type="low_var_kl"
        )
        | computed("`optimizer.max_grad_norm`", grad_clip=1.0, **_each("optim.clip_grad", 1.0)),
    )
    | _under(
        OPTIM,
        copied(lr=(1e-6, "optimizer.learning_rate"), weight_decay=(0.01, "optimizer.weight_decay"))
        | computed(
            "`optimizer.beta1`, `beta2` and `epsilon`", betas=None, **_each("override_optimizer_config.eps", 1e-8)
        )
        | computed("`optimizer.warmup_steps`", lr_warmup_steps=-1, lr_warmup_steps_ratio=0.0)
        | computed(
            "`optimizer.schedule`. A decay must go once to 0",
            lr_scheduler_type="constant",
            warmup_style=str,
            lr_decay_style="constant",
            min_lr_ratio=0.0,
            min_lr=0.0,
            lr_min=0.0,
            num_cycles=0.5,
        ),
    )
    | computed(
        "`optimizer.decay_all`, since Megatron alone does not decay norms. TorchTitan is refused",
        model_engine="dp",
        **_each(ACTOR + "strategy", "fsdp"),
    )
    | _under(
        FUNCTION,
        computed("`rewards.functions` and `rewards.correctness`", path=str, name="compute_score")
        | computed("`rewards.kwargs`", reward_kwargs=None),
    )
    | computed(
        "The function's arguments say how it is called. `naive`, `dapo`, `batch`, `prime` and `remote` are accepted",
        **_each("reward.reward_manager.name", "naive"),
    )
    | computed(
        "The `length_penalty` reward, with `dapo`",
        **{
            OVERLONG + "enable": False,
            OVERLONG + "len": int,
            OVERLONG + "penalty_factor": 1.0,
            "reward.reward_kwargs.max_resp_len": int,
        },
    )
    | computed("`teacher.name`", **{"distillation.enabled": False, TEACHER: str})
    | _under(
        DISTILLATION,
        computed("`teacher.weight` and `rewards.weights`", distillation_loss_coef=1.0, use_task_rewards=True)
        | computed(
            "Only `k1` as a policy gradient is accepted, without a clamp and with one update in a step",
            loss_mode="k3",
            use_policy_gradient=False,
            policy_loss_mode="vanilla",
            loss_max_clamp=float,
        ),
    )
    | _under(VALIDATION, computed("The `eval` settings", n=1, temperature=0.0, top_k=-1, top_p=1.0))
    | _under(
        "trainer.",
        computed("`eval.every`", test_freq=-1, val_before_train=True)
        | computed("`steps`, or else `epochs`", total_training_steps=int, total_epochs=30)
        | computed("`checkpoint.every` and `checkpoint.keep`", save_freq=-1, max_actor_ckpt_to_keep=int)
        | computed("`run_name` and `output_dir`", experiment_name="gsm8k", default_local_dir=str)
        | computed("`wandb_project`, if `wandb` is among the loggers", project_name="verl_examples", logger=None),
    )
)

WITHOUT_EFFECT: Table = (
    _under(
        ROLLOUT,
        no_effect(
            "paceline has samplers of its own, and `paceline plan` sizes them",
            """name mode nnodes n_gpus_per_node dtype quantization quantization_config_file gpu_memory_utilization
            enforce_eager cudagraph_capture_sizes free_cache_engine tensor_model_parallel_size data_parallel_size
            expert_parallel_size moe_tensor_parallel_size pipeline_model_parallel_size max_num_batched_tokens
            max_model_len max_num_seqs prompt_length enable_chunked_prefill enable_prefix_caching scheduling_policy
            load_format layered_summon multi_stage_wake_up skip_tokenizer_init update_weights_bucket_megabytes
            full_determinism seed calculate_log_probs logprobs_mode enable_rollout_routing_replay agent.num_workers
            mtp.* qat.* engine_kwargs.* checkpoint_engine.* disaggregation.*""",
        )
        | no_effect(
            SIZED_BY_PLAN,
            """log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz
            log_prob_max_token_len_per_gpu""",
        ),
    )
    | _under(
        ACTOR,
        no_effect(
            SIZED_BY_PLAN,
            """ppo_micro_batch_size ppo_micro_batch_size_per_gpu use_dynamic_bsz ppo_max_token_len_per_gpu
            ulysses_sequence_parallel_size use_remove_padding pad_to_length use_prefix_grouper entropy_checkpointing
            entropy_from_logits_with_chunking entropy_from_logits_chunk_size""",
        ),
    )
    | _under(
        MODEL,
        no_effect(
            SIZED_BY_PLAN, "use_remove_padding enable_gradient_checkpointing enable_activation_offload tiled_mlp.*"
        ),
    )
    | no_effect(SIZED_BY_PLAN, "trainer.balance_batch data.val_batch_size")
    | _under(
        "actor_rollout_ref.",
        no_effect(
            "It is about PyTorch, or the way that verl places and runs the model",
            """actor.fsdp_config.* actor.megatron.* actor.veomni.* actor.torchtitan.* actor.use_torch_compile
            actor.use_fused_kernels
            actor.router_replay.* actor.rollout_n actor.load_weight actor.optim.total_training_steps
            actor.optim.optimizer_impl actor.optim.use_checkpoint_opt_param_scheduler
            actor.optim.use_precision_aware_optimizer actor.optim.use_layer_wise_distributed_optimizer
            actor.optim.main_grads_dtype actor.optim.exp_avg_dtype actor.optim.exp_avg_sq_dtype
            actor.optim.override_optimizer_config.optimizer_cpu_offload
            actor.optim.override_optimizer_config.optimizer_offload_fraction
            actor.optim.override_optimizer_config.overlap_cpu_optimizer_d2h_h2d
            actor.optim.override_optimizer_config.use_precision_aware_optimizer ref.* model.use_shm model.use_liger
            model.use_fused_kernels model.fused_kernel_options.* model.override_config.attn_implementation
            hybrid_engine nccl_timeout""",
        ),
    )
    | no_effect(
        "The `cluster` settings describe the hardware, and paceline starts Ray itself",
        """trainer.nnodes trainer.n_gpus_per_node trainer.device trainer.ray_wait_register_center_timeout
        trainer.use_legacy_worker_impl trainer.use_v1 trainer.v1.* reward.num_workers ray_kwargs.* ray_init.*
        transfer_queue.* hydra.* distillation.nnodes distillation.n_gpus_per_node distillation.teacher_key
        distillation.teacher_models.teacher_model.*""",
    )
    | no_effect(
        "Every row is read at start-up, and `seed` orders them",
        """data.use_shm data.cache_dir data.dataloader_num_workers data.validation_shuffle data.return_raw_chat
        data.return_raw_input_ids data.return_full_prompt data.filter_overlong_prompts_workers
        actor_rollout_ref.actor.shuffle actor_rollout_ref.actor.data_loader_seed""",
    )
    | no_effect("A prompt that is too long is always dropped, and counted", "data.filter_overlong_prompts")
    | no_effect(
        "Only the language model is trained, and a row with an image is refused",
        """data.image_key data.video_key data.audio_key data.image_patch_size data.return_multi_modal_inputs
        data.mm_processor_kwargs.* actor_rollout_ref.actor.freeze_vision_tower""",
    )
    | no_effect(
        "As in verl, only the temperature decides whether to sample", f"{ROLLOUT}do_sample {VALIDATION}do_sample"
    )
    | no_effect(
        "Every step and episode is in the run folder, and `trace_steps` profiles",
        f"""trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir global_profiler.*
        {OVERLONG}log {ACTOR}calculate_entropy {ACTOR}calculate_sum_pi_squared {ACTOR}profiler.* {ROLLOUT}profiler.*
        {ROLLOUT}trace.* {ROLLOUT}prometheus.* {ROLLOUT}disable_log_stats {ROLLOUT}moe_load_balance_metrics_interval""",
    )
    | no_effect(
        "A checkpoint holds all that a resume needs, and SIGTERM saves one",
        f"trainer.esi_redundant_time trainer.del_local_ckpt_after_load {ACTOR}checkpoint.*",
    )
    | no_effect("It belongs to PPO's critic", "critic.* algorithm.gamma algorithm.lam trainer.max_critic_ckpt_to_keep")
    | no_effect(
        UNUSED_OPTION,
        f"""algorithm.kl_penalty algorithm.kl_ctrl.* algorithm.pf_ppo.* algorithm.gdpo_reward_keys
        algorithm.gdpo_reward_weights {FILTER}max_inflight_gen_batches {CORRECTION}loss_type
        {CORRECTION}rollout_rs_threshold reward.reward_model.* reward_model.* reward.reward_manager.module.*
        reward.sandbox_fusion.* {DISTILLATION}* skip.* data.custom_cls.name {ACTOR}tau_pos {ACTOR}tau_neg
        {ACTOR}policy_loss.clip_cov_ratio {ACTOR}policy_loss.clip_cov_lb {ACTOR}policy_loss.clip_cov_ub
        {ACTOR}policy_loss.kl_cov_ratio {ACTOR}policy_loss.ppo_kl_coef {ACTOR}policy_loss.dro_beta
        {ACTOR}policy_loss.tau_pos {ACTOR}policy_loss.tau_neg {CORRECTION}rollout_rs_threshold_lower
        trainer.resume_from_path {ACTOR}qat.* {OPTIM}lr_wsd_decay_style {OPTIM}lr_wsd_decay_steps
        {OPTIM}muon_* {MODEL}mtp.* {MODEL}lora.* {ROLLOUT}multi_turn.* {ROLLOUT}agent.custom_async_server.name""",
    )
)

UNSUPPORTED: Table = (
    unsupported("A prompt that is too long is dropped, and never cut", **_each("data.truncation", "error"))
    | unsupported(
        "A model's own code is never run",
        **_each(f"data.trust_remote_code {MODEL}trust_remote_code", False),
        **_each(MODEL + "external_lib", None),
    )
    | unsupported(
        "The model's context is that of its `config.json`",
        **_each(MODEL + "override_config.max_position_embeddings", None),
        **_each(MODEL + "override_config.model_config.max_position_embeddings", None),
    )
    | unsupported("`output_dir` is a folder or a `gs://` path", **_each("trainer.default_hdfs_dir", None))
    | unsupported("The warm-up is always as with `false`", **_each(OPTIM + "zero_indexed_step", True))
)

REFUSED: Table = (
    harmless_at((-1, 0), refused("Training samples from the whole distribution", **_each(ROLLOUT + "top_k", -1)))
    | _under(ROLLOUT, refused("Training samples from the whole distribution", top_p=1.0, repetition_penalty=1.0))
    | _under(
        ROLLOUT,
        refused("Every answer is sampled to its end, and no further", ignore_eos=False, over_sample_rate=0.0),
    )
    | refused(
        "The loss has no such term",
        **_each(ACTOR + "entropy_coeff", 0.0),
        **_each(f"algorithm.use_pf_ppo {MODEL}mtp.enable_train", False),
        **_each(
            f"""{ACTOR}megatron.override_transformer_config.moe_aux_loss_coeff
            {ACTOR}megatron.override_transformer_config.moe_z_loss_coeff""",
            0.0,
        ),
    )
    | refused(
        "paceline has a KL term only in the loss, as `use_kl_loss` does", **_each("algorithm.use_kl_in_reward", False)
    )
    | harmless_at(("token",), refused(ALWAYS_CORRECTED, **_each(CORRECTION + "rollout_is", str)))
    | harmless_at((-1, 2), refused(ALWAYS_CORRECTED, **_each(ACTOR + "tis_imp_ratio_cap", -1.0)))
    | _under(
        CORRECTION,
        refused(
            ALWAYS_CORRECTED,
            rollout_is_threshold=2.0,
            rollout_is_batch_normalize=False,
            rollout_rs=str,
            rollout_token_veto_threshold=float,
            bypass_mode=False,
        ),
    )
    | refused("There is no critic", **_each("trainer.critic_warmup", 0), **_each("critic.enable", False))
    | harmless_at(("AdamW", "adamw", "adam"), refused(ONLY_ADAMW, **_each(OPTIM + "optimizer", "AdamW")))
    | _under(
        OPTIM,
        refused(
            ONLY_ADAMW,
            lr_warmup_init=0.0,
            lr_start=0.0,
            lr_decay_steps=int,
            lr_decay_ratio=1.0,
            weight_decay_incr_style="constant",
            **_each("override_optimizer_config.*", None),
        ),
    )
    | refused("The rows are always shuffled, anew for each epoch", **_each("data.shuffle", True))
    | refused(
        "For the same job, choose and change the rows in `data.transform`",
        **_each("data.custom_cls.path data.sampler.* data.datagen.* trainer.v1.sampler.custom_sampler.path", None),
    )
    | refused("For the same job, call that column `data_source`", **_each("data.reward_fn_key", "data_source"))
    | refused(
        "For the same job, call the model or the sandbox from a reward function",
        **_each("reward.reward_model.enable reward_model.enable", False),
        **_each("reward.sandbox_fusion.url", None),
    )
    | refused(
        "A reward manager works on verl's tensors. For the same job, write it as a reward function",
        **_each("reward.reward_manager.source", "register"),
    )
    | refused(
        "verl's tools and agent loops are not read. For the same job, write them as `env.tools` or `env.factory`",
        **_each(ROLLOUT + "multi_turn.enable", False),
        **_each(ROLLOUT + "agent.default_agent_loop", "single_turn_agent"),
        **_each(
            f"""{ROLLOUT}multi_turn.tool_config_path {ROLLOUT}multi_turn.function_tool_path data.tool_config_path
            data.function_tool_path {ROLLOUT}agent.agent_loop_config_path {ROLLOUT}agent.custom_async_server.path""",
            None,
        ),
    )
    | refused(
        "paceline overlaps sampling and learning by another rule, which `rl.max_lag` sets",
        **_each("trainer.v1.trainer_mode", "sync"),
    )
    | refused(
        OWN_CONFIG,
        **_each(f"{MODEL}hf_config_path {MODEL}tokenizer_path data.tokenizer", None),
        **_each(
            f"""{MODEL}override_config.attention_dropout {MODEL}override_config.embd_pdrop
            {MODEL}override_config.resid_pdrop""",
            0.0,
        ),
    )
    | harmless_at((), refused(OWN_CONFIG, **_each(MODEL + "override_config.*", None)))
    | refused("paceline has one teacher for all rows", **_each("distillation.teacher_models.*", None))
    | refused("The reference is always the starting model", **_each("actor_rollout_ref.ref.model.path", None))
    | harmless_at((".*visual.*",), refused(PLAIN_LORA, **_each(MODEL + "exclude_modules", None)))
    | refused(
        PLAIN_LORA,
        **_each(f"{MODEL}target_parameters {MODEL}lora_adapter_path", None),
        **_each(MODEL + "lora.rank", 0),
    )
    | refused(
        "paceline trains only unquantised models",
        **_each(f"{ACTOR}qat.enable {ACTOR}fsdp_config.qat.enable {ACTOR}megatron.qat.enable", False),
    )
    | harmless_at(("auto", "disable"), refused(NO_CHECKPOINTS, **_each("trainer.resume_mode", "auto")))
    | refused(NO_CHECKPOINTS, **_each(ACTOR + "megatron.use_dist_checkpointing", False))
    | refused(
        "Every step samples new answers",
        **_each("skip.rollout.enable skip.rollout_tq.enable skip.async_rollout.enable", False),
    )
    | refused("For the same job, convert without it and run `paceline eval`", **_each("trainer.val_only", False))
)

KEYS: Table = TRANSLATED | WITHOUT_EFFECT | UNSUPPORTED | REFUSED


def rule_for(key: str) -> Rule | None:
    """Returns the key's own rule, or else that of the nearest group that holds it."""
    if key in KEYS:
        return KEYS[key]
    if key.startswith(OPTIM + "muon_"):
        return KEYS[OPTIM + "muon_*"]
    parts = key.split(".", maxsplit=8)
    groups = (".".join(parts[:length]) + ".*" for length in range(len(parts), 0, -1))
    return next((KEYS[group] for group in groups if group in KEYS), None)
