"""Lists every key of TRL 1.20's GRPOConfig and command line, some older ones, and Open R1's, with their defaults."""

from paceline.importers.table import Table, computed, copied, harmless_at, no_effect, refused, unsupported

CORRECTION = "Importance sampling always corrects for the sampler's logprobs, token by token, with a cap of 2"

KEYS: Table = (
    copied(
        model_name_or_path=(str, "model.name"),
        dataset_prompt_column=(str, "data.prompt_column"),
        system_prompt=(str, "data.system_prompt"),
        chat_template=(str, "data.chat_template"),
        chat_template_kwargs=(None, "data.chat_template_kwargs"),
        reward_weights=(None, "rewards.weights"),
        num_generations=(8, "rl.group_size"),
        beta=(0.0, "rl.kl_weight"),
        importance_sampling_level=("token", "rl.ratio_level"),
        mask_truncated_completions=(False, "rl.mask_cut_off"),
        learning_rate=(1e-6, "optimizer.learning_rate"),
        weight_decay=(0.0, "optimizer.weight_decay"),
        adam_beta1=(0.9, "optimizer.beta1"),
        adam_beta2=(0.999, "optimizer.beta2"),
        adam_epsilon=(1e-8, "optimizer.epsilon"),
        max_completion_length=(512, "rollout.max_new_tokens"),
        temperature=(1.0, "rollout.temperature"),
        seed=(42, "seed"),
    )
    | computed("`data.train`", dataset_name=str, datasets=None)
    | computed("`data.subset`", dataset_config=str)
    | computed("`data.train_split` and `data.eval_split`", dataset_train_split=str, dataset_test_split=str)
    | computed("`data.eval_fraction`; a number of rows is refused", test_split_size=float)
    | computed(
        "The number of processes, unless `--processes` gives it",
        num_processes=int,
        nproc_per_node=str,
        nnodes=1,
        accelerate_config=str,
        config_file=str,
    )
    | computed(
        "`rl.prompts_per_step` and `rl.mini_batches`",
        per_device_train_batch_size=8,
        gradient_accumulation_steps=1,
        steps_per_generation=int,
        generation_batch_size=int,
    )
    | computed("`rl.passes`", num_iterations=1)
    | computed("`steps`, or `epochs` if `max_steps` is not set", max_steps=-1, num_train_epochs=3.0)
    | computed("`rl.aggregation` and `rl.clipping`; `sapo`, `luspo` and `vespo` are refused", loss_type="dapo")
    | computed("`rl.clip_low` and `rl.clip_high`", epsilon=0.2, epsilon_high=float)
    | computed("`rl.advantage_scaling`", scale_rewards=None)
    | computed("`rl.kl_times_ratio`", use_bias_correction_kl=True)
    | computed("`optimizer.schedule`", lr_scheduler_type="linear")
    | computed("`optimizer.warmup_steps`", warmup_steps=0.0, warmup_ratio=0.0)
    | computed("`optimizer.max_grad_norm`", max_grad_norm=1.0)
    | computed("AdamW; any other optimizer is refused", optim="adamw_torch_fused")
    | computed("`rewards.functions`", reward_funcs=None)
    | computed("`env.tools` and `env.factory`, from names such as `module.name`", tools=None, environment_factory=None)
    | computed("`env.max_turns`, which also counts the turn after the last call", max_tool_calling_iterations=int)
    | computed("`data.max_prompt_tokens`; longer prompts are dropped, not cut", max_prompt_length=int)
    | computed("`run_name` and `output_dir`", run_name=str, output_dir=str)
    | computed("`wandb_project`", wandb_project=str)
    | computed("`checkpoint.every`", save_strategy=None, save_steps=500.0)
    | computed("`checkpoint.keep`, which is `all` without a limit", save_total_limit=int)
    | computed("`data.eval` and `eval.every`", eval_strategy=None, do_eval=False, eval_steps=float, logging_steps=10.0)
    | computed(
        "`checkpoint.best`, if the metric is `eval_reward`. That version is in `best/`, and `model/` is the last",
        load_best_model_at_end=False,
        metric_for_best_model=str,
        greater_is_better=True,
    )
    | computed("`eval.samples`", num_generations_eval=int)
    | computed("`model.dtype`, which is bfloat16 on accelerators unless both are false", bf16=True, fp16=False)
    | computed("`model.lora_rank` and `model.lora_alpha`", use_peft=False, lora_r=16, lora_alpha=32.0)
    | computed("`model.lora_targets`; unset, PEFT's default of `q_proj` and `v_proj`", lora_target_modules=None)
    | no_effect(
        "paceline has samplers of its own, and `paceline plan` sizes them",
        """use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
        vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
        vllm_tensor_parallel_size cache_implementation use_transformers_continuous_batching
        transformers_continuous_batching_config use_transformers_paged ds3_gather_for_generation""",
    )
    | no_effect(
        "Ray starts the processes",
        """num_machines machine_rank node_rank main_process_ip main_process_port master_addr master_port rdzv_backend
        rdzv_endpoint rdzv_id standalone multi_gpu gpu_ids mixed_precision""",
    )
    | no_effect(
        "It belongs to an option that is unsupported",
        """sapo_temperature_pos sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
        entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max ref_model_sync_steps
        ref_model_mixup_alpha bnb_4bit_quant_type
        use_bnb_nested_quant bnb_4bit_quant_storage optim_target_modules
        cosine_min_value_wrong cosine_max_value_wrong cosine_min_value_correct cosine_max_value_correct cosine_max_len
        repetition_n_grams repetition_max_penalty max_completion_len soft_punish_cache code_language code_provider
        code_eval_test_batch_size code_eval_scoring_mode parallel_code_exec_per_proc e2b_router_url morph_router_url
        ioi_provider""",
    )
    | no_effect("There is no dropout", "disable_dropout")
    | no_effect(
        "Master weights and logits are always float32",
        "dtype torch_dtype cast_lm_head_to_fp32 bf16_full_eval fp16_full_eval tf32",
    )
    | no_effect(
        "Episodes are packed, and the plan chooses micro-batches, remat and sharding",
        """pad_to_multiple_of gradient_checkpointing gradient_checkpointing_kwargs auto_find_batch_size
        group_by_length train_sampling_strategy length_column_name per_device_eval_batch_size
        eval_accumulation_steps average_tokens_across_devices fsdp fsdp_config deepspeed parallelism_config
        accelerator_config""",
    )
    | no_effect(
        "It is about PyTorch or the Trainer",
        """model_init_kwargs attn_implementation torch_compile torch_compile_backend
        torch_compile_mode use_liger_kernel use_liger_loss liger_kernel_config use_cache torch_empty_cache_steps
        full_determinism use_cpu local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph ddp_backend ddp_timeout ignore_bias_buffers debug skip_memory_metrics do_train do_predict
        label_names label_smoothing_factor prediction_loss_only eval_do_concat_batches eval_use_gather_object
        include_for_metrics batch_eval_metrics lora_task_type""",
    )
    | no_effect(
        "Every row is read at start-up, with all its columns, and `seed` shuffles them",
        """remove_unused_columns dataset_streaming streaming dataloader_drop_last dataloader_num_workers
        dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order""",
    )
    | no_effect(
        "Every step and episode is in the run folder",
        """logging_strategy logging_first_step logging_dir logging_nan_inf_filter log_on_each_node
        log_level log_level_replica disable_tqdm include_num_input_tokens_seen log_completions log_multimodal
        num_completions_to_print log_unique_prompts wandb_log_unique_prompts""",
    )
    | no_effect("Evaluation always runs before and after training", "eval_on_start")
    | no_effect(
        "The same command resumes, and SIGTERM saves",
        """overwrite_output_dir save_on_each_node enable_jit_checkpoint
        restore_callback_states_from_checkpoint""",
    )
    | no_effect(
        "Nothing is uploaded",
        """hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision trackio_space_id
        trackio_bucket_id trackio_static_space_id hub_model_revision overwrite_hub_revision""",
    )
    | no_effect("TensorBoard is always written, and `wandb_project` adds Weights & Biases", "report_to project")
    | unsupported(
        "Set `WANDB_ENTITY` and `WANDB_RUN_GROUP` in the environment", wandb_entity=None, wandb_run_group=None
    )
    | unsupported("No variable is set; set those that your rewards need in the environment", env=None)
    | unsupported("There are no callbacks", callbacks=None, benchmarks=None)
    | unsupported("The adapters have no dropout", lora_dropout=None)
    | unsupported("A mixture of experts is trained without a load-balancing loss", router_aux_loss_coef=None)
    | unsupported("A model's own code is never run", trust_remote_code=False)
    | unsupported("`seed` shuffles the rows", data_seed=None)
    | unsupported("`eval.every` counts from the first step", eval_delay=None)
    | unsupported("A checkpoint always holds all that a resume needs", save_only_model=False, ignore_data_skip=False)
    | harmless_at(
        (False, True),
        unsupported("The same command resumes, but never from a checkpoint of TRL's", resume_from_checkpoint=None),
    )
    | harmless_at((True,), unsupported(CORRECTION, vllm_importance_sampling_correction=None))
    | harmless_at(("token_truncate",), unsupported(CORRECTION, vllm_importance_sampling_mode=None))
    | harmless_at(
        (2,), unsupported(CORRECTION, vllm_importance_sampling_clip_max=None, vllm_importance_sampling_cap=None)
    )
    | unsupported(CORRECTION, vllm_importance_sampling_clip_min=None)
    | unsupported(
        "Upload the run's `model/` yourself",
        push_to_hub=False,
        push_to_hub_revision=False,
        log_completions_hub_repo=None,
    )
    | unsupported("The rows are always shuffled, anew for each epoch", shuffle_dataset=True)
    | harmless_at((0, -1), refused("Training samples from the whole distribution", top_k=0))
    | refused(
        "Training samples from the whole distribution",
        top_p=1.0,
        min_p=float,
        repetition_penalty=1.0,
        generation_kwargs=None,
        vllm_structured_outputs_regex=None,
    )
    | refused(
        "The loss has no such term",
        delta=float,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        entropy_coef=0.0,
        use_adaptive_entropy=False,
        neftune_noise_alpha=float,
    )
    | refused("Rewards are summed before they are normalised", multi_objective_aggregation="sum_then_normalize")
    | refused("The reference is always the starting model", sync_ref_model=False)
    | refused("For the same job, call the model from a reward function", reward_model_name_or_path=None)
    | refused(
        "It samples through TRL's PyTorch trainer, where paceline has samplers of its own. For the same job, write its "
        "turns as an environment with `reset` and either tools or `step(text)`",
        rollout_func=None,
    )
    | refused(
        "`datasets` lists whole sources. In a recipe, `data.weights` can then draw them in a ratio",
        dataset_mixture=None,
    )
    | refused("The optimizer and its schedules take no other options", lr_scheduler_kwargs=None, optim_args=None)
    | refused(
        "paceline trains only plain LoRA, on an unquantised model",
        use_rslora=False,
        use_dora=False,
        lora_target_parameters=None,
        lora_modules_to_save=None,
        load_in_8bit=False,
        load_in_4bit=False,
    )
    | refused("For the same job, download that revision and name its folder", model_revision="main")
)
