"""What becomes of each flag of `vllm serve` and each argument of `LLM`, as of vLLM 0.26.0.

A few that vLLM has dropped are here too, because launch lines still carry them.
"""

from typing import NamedTuple

from paceline.vllm_settings import values
from paceline.vllm_settings.rules import Honoured, Ignored, Refused, Rule, is_off


class Row(NamedTuple):
    """Names, with spaces between them, by what follows the flag: one word, nothing, or several words."""

    rule: Rule
    settings: str = ""
    switches: str = ""
    lists: str = ""

    @property
    def names(self) -> list[str]:
        return f"{self.settings} {self.switches} {self.lists}".split()


ONLY_FOR_A_SERVER = Ignored("only a server has a use for it")

_HONOURED = (
    Row(
        Honoured(),
        "model tokenizer revision tokenizer_revision download_dir dtype seed generation_config tensor_parallel_size "
        "max_num_seqs max_logprobs block_size gpu_memory_utilization num_gpu_blocks_override tool_call_parser "
        "reasoning_parser host port root_path ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers",
        switches="trust_remote_code skip_tokenizer_init enforce_eager enable_chunked_prefill enable_prefix_caching "
        "disable_sliding_window trust_request_chat_template allow_credentials",
        lists="api_key",
    ),
    Row(
        Honoured(),
        "pipeline_parallel_size data_parallel_size",
        switches="enable_expert_parallel disable_custom_all_reduce",
    ),
    Row(Honoured(), "max_loras max_lora_rank max_cpu_loras", switches="enable_lora"),
    Row(Honoured(values.adapters), lists="lora_modules"),
    Row(Honoured(values.context_length), "max_model_len"),
    Row(Honoured(values.token_count), "max_num_batched_tokens"),
    Row(Honoured(values.cache_dtype), "kv_cache_dtype"),
    Row(Honoured(values.executor), "distributed_executor_backend"),
    Row(Honoured(values.load_format), "load_format"),
    Row(Honoured(values.quantization), "quantization"),
    Row(Honoured(values.attention_backend), "attention_backend"),
    Row(Honoured(values.speculation), "speculative_config"),
    Row(Honoured(values.runner, "runner"), "runner convert task"),
    Row(Honoured(values.pooler), "pooler_config"),
    Row(Honoured(values.json_value), "hf_overrides override_generation_config default_chat_template_kwargs"),
    Row(Honoured(values.texts), lists="allowed_origins allowed_methods allowed_headers"),
    Row(Honoured(values.reasoning_parser_within, "reasoning_parser"), "structured_outputs_config"),
    Row(Honoured(values.json_value, "drain_timeout_s"), "shutdown_timeout"),
    Row(Honoured(is_off, "log_requests"), switches="disable_uvicorn_access_log"),
    Row(Honoured(values.shows_requests, "log_requests"), "uvicorn_log_level"),
)

# The server has these, and honours them. Their rules are for `LLM`.
_SERVERS_OWN = (
    Row(ONLY_FOR_A_SERVER, switches="disable_log_stats", lists="served_model_name"),
    Row(Refused("give it to each call of `chat`"), "chat_template"),
)

_IGNORED = (
    Row(
        Ignored("Paceline always does that"),
        switches="enable_auto_tool_choice exclude_tools_when_tool_choice_none enable_prompt_tokens_details "
        "enable_request_id_headers async_scheduling enable_reasoning",
    ),
    Row(Ignored("an LLM can always sleep"), switches="enable_sleep_mode"),
    Row(
        Ignored("it tunes vLLM's kernels or its compiler"),
        "compilation_config optimization_level performance_mode max_cudagraph_capture_size ir_op_priority "
        "attention_config kernel_config moe_backend linear_backend mamba_backend mamba_config gdn_prefill_backend "
        "mamba_cache_philox_rounds additional_config max_seq_len_to_capture guided_decoding_backend",
        switches="disable_cascade_attn enable_flashinfer_autotune enable_bf16x3_router_gemm "
        "use_fp64_gumbel enable_cumem_allocator kv_sharing_fast_prefill enable_flash_late_interaction",
        lists="cudagraph_capture_sizes",
    ),
    Row(
        Ignored("it tunes vLLM's scheduler or its cache"),
        "max_num_scheduled_tokens max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold "
        "prefill_schedule_interval watermark stream_interval prefix_caching_hash_algo prefix_match_unit swap_space "
        "mamba_block_size mamba_cache_mode kv_offloading_size kv_offloading_backend",
        switches="scheduler_reserve_full_isl disable_hybrid_kv_cache_manager",
    ),
    Row(Ignored("requests run by priority, and in order of arrival among equals"), "scheduling_policy"),
    Row(
        Ignored("it tunes how vLLM loads a model"),
        "safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size "
        "max_parallel_loading_workers model_loader_extra_config pt_load_map_location",
        switches="use_tqdm_on_load allow_deprecated_quantization fail_on_environ_validation",
        lists="ignore_patterns",
    ),
    Row(
        Ignored("it tunes vLLM's processes and how they talk"),
        "api_server_count renderer_num_workers master_addr master_port distributed_timeout_seconds "
        "cpu_distributed_timeout_seconds data_parallel_backend data_parallel_address data_parallel_rpc_port "
        "data_parallel_size_local data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold all2all_backend ubatch_size "
        "dbo_decode_token_threshold dbo_prefill_token_threshold",
        switches="numa_bind enable_dbo disable_nccl_for_dp_synchronization",
        lists="numa_bind_nodes numa_bind_cpus",
    ),
    Row(
        Ignored("Paceline takes text only, and refuses other content"),
        "limit_mm_per_prompt allowed_local_media_path media_io_kwargs mm_processor_kwargs mm_processor_cache_gb "
        "mm_processor_cache_type mm_shm_cache_max_object_size_mb mm_encoder_tp_mode mm_encoder_attn_backend "
        "mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path "
        "mm_encoder_fp8_scale_save_margin mm_tensor_ipc mm_ipc_gpu_memory_gb video_pruning_rate",
        switches="language_model_only interleave_mm_strings skip_mm_profiling disable_chunked_mm_input "
        "enable_mm_processor_stats",
        lists="allowed_media_domains",
    ),
    Row(
        Ignored("it tunes how vLLM runs adapters, or a feature that Paceline lacks"),
        "lora_dtype eplb_config expert_placement_strategy dcp_comm_backend "
        "dcp_kv_cache_interleave_size cp_kv_cache_interleave_size offload_backend offload_num_in_group "
        "offload_prefetch_step",
        switches="fully_sharded_loras enable_tower_connector_lora specialize_active_lora enable_mixed_moe_lora_format "
        "enable_moe_shared_loras enable_ep_weight_filter",
        lists="cpu_offload_params offload_params",
    ),
    Row(
        Ignored("the log has a line for each request but the probes, and never its text; see log_level"),
        "max_log_len log_config_file disable_access_log_for_endpoints",
        switches="enable_log_requests disable_log_requests enable_log_outputs enable_log_deltas log_error_stack "
        "aggregate_engine_logging enable_logging_iteration_details",
    ),
    Row(
        Ignored("Paceline has no traces or profiler, and its own metrics; see export_vllm_metrics"),
        "otlp_traces_endpoint show_hidden_metrics_for_version kv_cache_metrics_sample jit_monitor_mode profiler_config",
        switches="kv_cache_metrics cudagraph_metrics enable_mfu_metrics enable_layerwise_nvtx_tracing "
        "jit_monitor_verbose ray_workers_use_nsight enable_server_load_tracking",
        lists="collect_detailed_traces",
    ),
    Row(Ignored("the server has no pages of documentation"), switches="disable_fastapi_docs enable_offline_docs"),
)

_REFUSED = (
    Row(Refused("only text is served; name adapters with lora_modules"), "default_mm_loras"),
    Row(Refused("leave it out: all of an adapter's modules apply"), lists="lora_target_modules"),
    Row(
        Refused("use tensor_parallel_size or pipeline_parallel_size, which may span nodes", ("1",)),
        "prefill_context_parallel_size decode_context_parallel_size",
    ),
    Row(Refused("remove it; experts stay on the ranks that loaded them"), switches="enable_elastic_ep enable_eplb"),
    Row(Refused("join the nodes with `ray start`, and run the command once, on the head", ("1",)), "nnodes"),
    Row(
        Refused("run the command once, on a Ray cluster's head; it starts all of data_parallel_size"),
        "node_rank data_parallel_rank data_parallel_start_rank",
        switches="headless data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb",
    ),
    Row(Refused("set HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES"), "device_ids"),
    Row(
        Refused('use speculative_config, such as {"method": "mtp", "num_speculative_tokens": 3}'),
        "spec_method spec_model spec_tokens",
    ),
    Row(Refused("hand new weights to LLM.load_weights"), "weight_transfer_config"),
    Row(
        Refused("Paceline only generates text, token by token, or embeds it; keep vLLM for this model"),
        "diffusion_config",
        switches="mm_encoder_only",
    ),
    Row(Refused("send text or token ids"), switches="enable_prompt_embeds enable_mm_embeds"),
    Row(
        Refused("the weights must fit the GPUs; raise tensor_parallel_size, or set quantization='fp8'"),
        "cpu_offload_gb offload_group_size",
    ),
    Row(Refused("set gpu_memory_utilization or num_gpu_blocks_override"), "kv_cache_memory_bytes"),
    Row(Refused("set quantization='fp8', or serve a checkpoint that is quantised already"), "quantization_config"),
    Row(
        Refused("remove it; kv_cache_dtype applies to every layer, and with no scales"),
        switches="calculate_kv_scales",
        lists="kv_cache_dtype_skip_layers",
    ),
    Row(
        Refused("remove it; dtype sets the precision, and a recurrent state is in float32", ("auto", "float32")),
        "mamba_ssm_cache_dtype",
    ),
    Row(
        Refused("remove it; dtype sets the precision", ("auto",)),
        "override_attention_dtype mamba_cache_dtype",
        switches="enable_mamba_cache_stochastic_rounding",
    ),
    Row(Refused(values.OWN_FORMAT_ONLY, ("auto", "hf", "slow", "deepseek_v32")), "tokenizer_mode"),
    Row(Refused(values.OWN_FORMAT_ONLY, ("auto", "hf")), "config_format"),
    Row(Refused("remove it; `paceline inspect` says whether a model is served", ("auto", "vllm")), "model_impl"),
    Row(Refused("put the change in hf_overrides"), "hf_config_path rope_scaling rope_theta"),
    Row(Refused("give the folder of the weights as the model"), "model_weights"),
    Row(Refused("set revision or tokenizer_revision, which pin the tokenizer's code too"), "code_revision"),
    Row(Refused("set the variable HF_TOKEN, which reaches the workers too", ("true",)), "hf_token"),
    Row(Refused("remove it; logprobs are always the raw model's", ("raw_logprobs",)), "logprobs_mode"),
    Row(
        Refused("use logit_bias, bad_words, allowed_token_ids or structured_outputs in the requests"),
        lists="logits_processors",
    ),
    Row(
        Refused("choose one of the built-in formats, with tool_call_parser or reasoning_parser"),
        "tool_parser_plugin reasoning_parser_plugin reasoning_config",
    ),
    Row(
        Refused("remove it; code that is written against vLLM's insides cannot run here", ("auto",)),
        "worker_cls worker_extension_cls scheduler_cls model_class_overrides io_processor_plugin",
    ),
    Row(
        Refused("remove it; a group computes and keeps its own cache, and data_parallel_size routes by prefix"),
        "kv_transfer_config kv_events_config ec_transfer_config",
    ),
    Row(Refused("run the tools in the client"), "tool_server"),
    Row(
        Refused("remove it; a template gets each message's text as one string", ("auto", "string")),
        "chat_template_content_format",
    ),
    Row(Refused("remove it; a reply's role is assistant", ("assistant",)), "response_role"),
    Row(Refused("set return_token_ids in the requests"), switches="return_tokens_as_token_ids"),
    Row(Refused("set skip_tokenizer_init, and send token ids to /v1/completions"), switches="tokens_only"),
    Row(Refused("set stream_options.include_usage in the requests"), switches="enable_force_include_usage"),
    Row(Refused("read the times from the log, by X-Request-Id"), switches="enable_per_request_metrics"),
    Row(Refused("load the tokenizer in the client, or use /tokenize"), switches="enable_tokenizer_info_endpoint"),
    Row(
        Refused("remove it; replies do not carry that"),
        "fingerprint_mode fingerprint_value",
        switches="enable_return_routed_experts",
    ),
    Row(Refused("use HTTP, on host and port"), "uds", switches="grpc"),
    Row(
        Refused("do that in a proxy before the server"),
        "middleware h11_max_incomplete_event_size h11_max_header_count",
        switches="enable_ssl_refresh",
    ),
)

ROWS = (*_HONOURED, *_SERVERS_OWN, *_IGNORED, *_REFUSED)
RULES = {name: row.rule for row in ROWS for name in row.names}
# As a flag, each may be "" or "None", as a template leaves it, and then has its default. No guard of the server may.
OPTIONAL = frozenset(
    {"tokenizer", "revision", "tokenizer_revision", "download_dir", "chat_template", "root_path", "quantization"}
    | {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "num_gpu_blocks_override", "max_cpu_loras"}
    | {"tool_call_parser", "reasoning_parser", "distributed_executor_backend", "attention_backend"}
    | {"speculative_config", "pooler_config", "default_chat_template_kwargs"}
)
SHORT_FLAGS = {
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
}
