"""Lists every key of MaxText's RL trainer, with its stock rl.yml's defaults. Keys under `rl:` have no prefix here."""

from paceline.importers.table import Table, computed, copied, harmless_at, no_effect, refused, unsupported

STOCK_TEMPLATE = "maxtext/examples/chat_templates/gsm8k_rl.json"
STRATEGIES = {
    "greedy": {"eval_temperature": 0.01, "eval_top_k": 1, "eval_top_p": 1.0},
    "standard": {"eval_temperature": 0.7, "eval_top_k": 50, "eval_top_p": 0.95},
    "liberal": {"eval_temperature": 0.85, "eval_top_k": 2000, "eval_top_p": 1.0},
}
RENAMED = {"micro_batch_size": "train_micro_batch_size", "debug.rl": "debug"}
"""Maps the names that keys had before MaxText moved its RL code to their present names."""
PREFIXES = (
    "ici_",
    "dcn_",
    "profiler_",
    "sa_",
    "local_sa_",
    "xprof_",
    "dump_",
    "grain_",
    "elastic_",
    "managed_mldiagnostics_",
    "wi_tile_",
    "wo_tile_",
    "ragged_gather_",
)
"""The keys that begin with one of these share a row in the table, such as `ici_*`, unless they have their own."""

TASK: Table = computed(
    "The tags of the prompt and the rewards",
    reasoning_start_token="<reasoning>",
    reasoning_end_token="</reasoning>",
    solution_start_token="<answer>",
    solution_end_token="</answer>",
    reasoning_start_token_in_prompt=False,
) | computed(
    "The scores of the tag rewards",
    reward_exact_answer=1.0,
    reward_white_space_format_match=1.0,
    reward_exact_format_match=0.1,
    reward_partial_format_match=0.0,
    penalty_incorrect_format=0.0,
    penalty_incorrect_answer=0.0,
)

KEYS: Table = (
    TASK
    | copied(
        run_name=(str, "run_name"),
        base_output_directory=(str, "output_dir"),
        data_shuffle_seed=(42, "seed"),
        load_parameters_path=(str, "model.weights"),
        hf_subset=("main", "data.subset"),
        train_split=("train", "data.train_split"),
        eval_split=("test", "data.eval_split"),
        max_prefill_predict_length=(256, "data.max_prompt_tokens"),
        math_verify_timeout=(120.0, "rewards.timeout_s"),
        batch_size=(1, "rl.prompts_per_step"),
        num_generations=(2, "rl.group_size"),
        num_iterations=(1, "rl.passes"),
        grpo_beta=(0.08, "rl.kl_weight"),
        learning_rate=(3e-6, "optimizer.learning_rate"),
        adam_b1=(0.9, "optimizer.beta1"),
        adam_b2=(0.99, "optimizer.beta2"),
        adam_weight_decay=(0.1, "optimizer.weight_decay"),
        gradient_clipping_threshold=(0.1, "optimizer.max_grad_norm"),
        decode_sampling_temperature=(0.9, "rollout.temperature"),
        stop_strings=(None, "rollout.stop_strings"),
        max_num_seqs=(int, "rollout.concurrent_episodes"),
        max_num_checkpoints_to_keep=(10, "checkpoint.keep"),
    )
    | computed("`model.name`, whose `config.json` gives the architecture", tokenizer_path=str, model_name=str)
    | computed("`HF_TOKEN`, for this run. It is never shown or stored", hf_access_token=str)
    | computed(
        "`steps`, and with several epochs `data.max_rows`", steps=int, num_batches=4, train_fraction=1.0, num_epoch=1
    )
    | computed("`rl.ratio_level`", loss_algo="grpo")
    | computed("`rl.aggregation`", loss_agg_mode="sequence-mean-token-mean")
    | computed("`rl.clip_low` and `rl.clip_high`", grpo_epsilon=0.2, epsilon_high=float)
    | computed(
        "On the agentic path, `rl.max_lag` and a system message",
        use_agentic_rollout=False,
        off_policy_steps=0,
        system_prompt="",
    )
    | computed("`optimizer.warmup_steps`", warmup_steps_fraction=0.1)
    | computed("`rollout.max_new_tokens`, once the prompt's length is taken off", max_target_length=1024)
    | computed(
        "`rollout.preferred_tensor_parallel`, which the plan lowers if the hosts or the model demand it",
        rollout_tensor_parallelism=1,
    )
    | computed("`wandb_project`", enable_wandb=False, wandb_project_name="maxtext")
    | computed("The schedule is as long as the run; any other length is refused", learning_rate_schedule_steps=-1)
    | computed("`checkpoint.every`", enable_checkpointing=True, checkpoint_period=50)
    | computed("`data.train`", dataset_name="openai/gsm8k", hf_train_files=str)
    | computed("`data.eval` or `data.eval_fraction`", eval_dataset_name="openai/gsm8k", hf_eval_files=str)
    | computed("`data.transform`", dataset_processor_path="")
    | computed("The prompt's template", data_template_path=STOCK_TEMPLATE)
    | computed("The tokenizer's chat template", chat_template=str, chat_template_path=str)
    | computed("`rewards.functions`", reward_functions_path="", reward_functions=None)
    | computed("`eval.prompts` and `eval.every`", num_test_batches=5, eval_batch_size=-1, eval_interval=10)
    | computed(
        "`eval.temperature`, `eval.top_k`, `eval.top_p` and `eval.samples`",
        eval_sampling_strategy="greedy",
        generation_configs=STRATEGIES,
        num_eval_passes=1,
    )
    | no_effect(
        "`cluster.*` says who gets which chips",
        """logical_axis_rules override_logical_axis_rules hardware allow_split_physical_axes ici_* dcn_* mesh_axes
        data_sharding shard_mode sharding_tolerance shard_optimizer_over_data num_slices subslice_shape
        enable_single_controller use_pathways_reshard inference_replicas
        inference_devices_per_replica inference_rollouts jax_distributed_initialization_timeout""",
        trainer_devices_fraction=0.5,
        sampler_devices_fraction=0.5,
        chips_per_vm=4,
        use_pathways=True,
        num_trainer_slices=-1,
        num_samplers_slices=-1,
        rollout_data_parallelism=-1,
        skip_jax_distributed_system=True,
    )
    | no_effect(
        "`learner.expert_parallel` divides the experts among the learner's devices",
        """ici_expert_parallelism dcn_expert_parallelism shard_exp_on_fsdp use_2d_fsdp_sharding use_ring_of_experts
        moe_fsdp_use_two_stage_all_gather moe_dispatch_no_expert_sharding""",
    )
    | no_effect(
        "Each of a sampler's devices holds a slice of every expert",
        "enable_expert_parallel",
        rollout_expert_parallelism=1,
    )
    | no_effect(
        "The learner replays the sampler's experts unless `learner.replay_routing=false`", "return_routed_experts"
    )
    | no_effect(
        "Episodes are packed, and the plan chooses micro-batches, attention and remat",
        """max_seq_token_per_tpu per_device_batch_size attention remat_policy decoder_layer_input query_proj key_proj
        value_proj optimizer_memory_host_offload num_vocab_tiling sa_* local_sa_* use_tokamax_splash
        use_jax_splash use_splash_scheduler context mlpwi mlpwi_0 mlpwi_1 mlpwo qkv_proj out_proj attention_out
        parameter_memory_host_offload packing max_segments_per_seq moe_mlpwi_0 moe_mlpwi_1 moe_mlpwo""",
        train_micro_batch_size=-1,
        rollout_micro_batch_size=-1,
    )
    | no_effect(
        "The plan sets vLLM up",
        """kv_cache_buffer hbm_utilization_vllm swap_space_vllm_gb enable_dp_attention max_num_batched_tokens
        async_scheduling enable_prefix_caching max_concurrency vllm_block_size vllm_hf_overrides vllm_additional_config
        vllm_load_format reshard_chunk_size free_kv_cache_during_weight_sync
        gc_collect_after_weight_sync vllm_hf_config_path use_standalone_converter use_weight_converter
        weight_sync_debug log_weight_sync_time return_log_prob""",
    )
    | no_effect(
        "It chooses among MaxText's own implementations of the model",
        """enable_nnx pure_nnx pure_nnx_decoder shardy use_iota_embed fused_qkv fused_mlp megablox sparse_matmul
        use_custom_sort_vjp prefuse_moe_weights param_scan_axis use_tokamax_gmm use_gmm_v2 merge_gating_gmm
        wi_tile_* wo_tile_* use_ragged_sort ragged_gather_* num_moe_token_chunks num_moe_emb_chunks moe_chunk_barrier
        gdn_chunk_size""",
    )
    | no_effect("There is no dropout", "enable_dropout")
    | no_effect("Compiled programs are cached beside the runs", "jax_cache_dir")
    | no_effect(
        "Master weights are float32; `model.dtype` is for compute",
        """dtype mu_dtype grad_dtype matmul_precision
        activations_in_float32 float32_logits float32_qk_product logits_dot_in_fp32 cast_logits_to_fp32
        float32_gate_logits float32_weight_sum""",
        weight_dtype="bfloat16",
    )
    | no_effect(
        "Weights are read as they are stored, and checkpoints are written in the background",
        """scan_layers convert_checkpoint_if_possible load_checkpoint_only_once checkpoint_storage_use_ocdbt
        checkpoint_storage_use_zarr3 async_checkpointing debug_converter gcs_debug_path
        checkpoint_storage_concurrent_gb checkpoint_storage_target_data_file_size_bytes enable_orbax_v1
        enable_single_replica_ckpt_restoring colocated_python_checkpointing save_checkpoint_on_completion""",
    )
    | no_effect(
        "Every step and episode is in the run folder, with its times",
        """enable_tunix_perf_metrics eval_make_lst eval_corr_lst enable_goodput_recording goodput_job_name
        monitor_goodput enable_pathways_goodput log_config enable_tensorboard gcs_metrics save_config_to_gcs
        metrics_file""",
        log_period=20,
        debug=False,
    )
    | no_effect("The mean, pass@k and the majority are all reported", eval_mode="pass")
    | no_effect(
        "`cluster.scorers` is the number of reward processes",
        "math_verify_num_procs reward_num_workers reward_worker_timeout_seconds",
    )
    | no_effect(
        "MaxText's RL trainer does not read it either",
        """adam_eps adam_eps_root opt_type gradient_accumulation_steps lr_schedule_type learning_rate_final_fraction
        eval_steps enable_data_shuffling dataset_type dataset_path hf_path hf_name hf_data_dir hf_eval_split grain_*
        load_balance_loss_weight""",
        reward_ratio_guess_to_answer_high=0.0,
        reward_ratio_guess_to_answer_low=0.0,
    )
    | no_effect("The file that it names is read first", "base_config")
    | no_effect(
        "`trace_steps` takes traces",
        """profiler profiler_* skip_first_n_steps_for_profiler upload_all_profiler_results profile_cleanly xprof_*""",
    )
    | no_effect("The tokenizer is always in Hugging Face's format", "tokenizer_type")
    | unsupported("Evaluation takes the first held-out rows", test_batch_start_index=0)
    | harmless_at((0, -1), unsupported("Training samples from the whole distribution", decode_sampling_top_k=50))
    | harmless_at((1, -1), unsupported("Training samples from the whole distribution", decode_sampling_nucleus_p=1.0))
    | unsupported("The run in Weights & Biases is named after `run_name`", wandb_run_name=None)
    | unsupported(
        "Metrics go only to the run folder, TensorBoard and `wandb_project`",
        use_vertex_tensorboard=False,
        vertex_tensorboard_project=None,
        vertex_tensorboard_region=None,
        managed_mldiagnostics=False,
        **{"managed_mldiagnostics_*": None},
    )
    | unsupported("No token is ever dropped by an expert", capacity_factor=-1.0, ragged_buffer_factor=-1.0)
    | unsupported("No compiled program is written out", **{"dump_*": None})
    | unsupported(
        "After a failure, the run resumes from an ordinary checkpoint",
        enable_emergency_checkpoint=False,
        enable_multi_tier_checkpointing=False,
        local_checkpoint_directory=None,
        local_checkpoint_period=None,
        **{"elastic_*": None},
    )
    | unsupported(
        "The architecture is that of `config.json`",
        vocab_size=None,
        base_emb_dim=None,
        base_mlp_dim=None,
        base_num_query_heads=None,
        base_num_kv_heads=None,
        base_num_decoder_layers=None,
        head_dim=None,
        num_experts=None,
        num_experts_per_tok=None,
        base_moe_mlp_dim=None,
        shared_experts=None,
        norm_topk_prob=None,
        sliding_window_size=None,
    )
    | refused("The architecture is that of `config.json`", override_model_config=False)
    | refused("The router always chooses the experts", use_random_routing=False)
    | refused("Only the language model is trained, on text", use_multimodal=False)
    | refused("There is no dropout", dropout_rate=0.0)
    | refused("paceline trains only unquantised models", quantization=None, quantize_kvcache=False)
    | refused("MaxText's optimizer state is not read", load_full_state_path=None)
)
