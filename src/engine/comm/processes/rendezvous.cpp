#include "engine/comm/processes/rendezvous.h"

#include <numeric>
#include <thread>

#include "checker/trace/call.h"
#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kMasterAddress = "master_address";
constexpr const char* kFailure = "failure";

/// Ranks look for another's failure this often, and the store's host outlives several looks.
constexpr Seconds kLook{0.2};

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

// Each agent of torchrun counts restarts by itself, so the count cannot name an attempt. Instead
// each process draws a ticket, and rank 0 answers every ticket with its own.
constexpr const char* kTickets = "rankwise/tickets";

std::string answer_to(int64_t ticket) { return fmt::format("{}/{}", kTickets, ticket); }

std::string find_attempt(c10d::Store& store, int rank, Seconds timeout) {
  const int64_t ticket = store.add(kTickets, 1);
  if (rank == 0) return std::to_string(ticket);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!store.check({answer_to(ticket)})) {
    if (std::chrono::steady_clock::now() > deadline)
      fail("timed out after {:g} s: rank 0 never joined the job", timeout.count());
    std::this_thread::sleep_for(kLook / 4);
  }
  return store.get_to_str(answer_to(ticket));
}

/// Why the job cannot start, if it cannot.
std::string wait_for_job(const Rendezvous& rendezvous, c10d::Store& store, const Job& job,
                         Seconds timeout) {
  if (!record_arrival(store, job.rank))
    return fmt::format("two processes claim to be rank {}", job.rank);
  std::vector<int> missing(job.size);
  std::iota(missing.begin(), missing.end(), 0);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!wait_for_arrivals(store, job.size, kLook / 4)) {
    if (job.rank == 0 && job.launcher_owns_store) rendezvous.admit();
    if (store.check({kFailure})) return store.get_to_str(kFailure);
    if (std::chrono::steady_clock::now() < deadline) continue;
    missing = not_arrived(store, missing);
    if (missing.empty()) break;
    return fmt::format("timed out after {:g} s: {} never joined the job", timeout.count(),
                       collective_log::describe_ranks(missing));
  }
  return "";
}

}  // namespace

Rendezvous::Rendezvous(const Job& job, Seconds timeout) {
  if (job.host.empty()) {
    fail("{} does not say where rank 0 is: set MASTER_ADDR to its host on every rank",
         job.launcher);
  }
  if (job.local_size == job.size) interface = kLoopback;
  Socket listener;
  if (job.rank == 0 && !job.launcher_owns_store) {
    try {
      listener = Socket::listen(interface, job.port);
    } catch (const Error& error) {
      fail("{}. Set MASTER_PORT to a free port on every rank", error.what());
    }
  }
  // The store's own connection would not tell the addresses of its ends.
  const std::string host = job.launcher_owns_store || interface.empty() ? job.host : interface;
  const Socket probe = Socket::connect(host, job.port, timeout);
  if (!probe.is_open()) {
    fail(
        "timed out after {:g} s: rank 0 never joined the job, at {}:{}. Check that it was started, "
        "and MASTER_ADDR and MASTER_PORT",
        timeout.count(), printable(host), job.port);
  }
  own_address = interface.empty() ? probe.endpoint().first : interface;
  store_address = probe.peer_address();
  store = open_store(host, job.port, std::move(listener), timeout);
  if (job.launcher_owns_store) attempt = find_attempt(*store, job.rank, timeout);
}

void Rendezvous::admit() const {
  const std::string answered = answer_to(0);
  const int64_t drawn = store->add(kTickets, 0);
  for (int64_t ticket = store->add(answered, 0); ticket < drawn; ticket = store->add(answered, 1))
    store->set(answer_to(ticket + 1), attempt);
}

std::string Rendezvous::join(c10d::Store& launch_store, const Job& job, Seconds timeout) const {
  // Rank 0's host may not know how others reach it: its own name often resolves to loopback there.
  if (interface.empty() && !is_loopback(store_address))
    launch_store.set(kMasterAddress, store_address);
  if (const std::string failure = wait_for_job(*this, launch_store, job, timeout);
      !failure.empty()) {
    launch_store.set(kFailure, failure);
    if (job.rank == 0) std::this_thread::sleep_for(5 * kLook);
    throw Error(failure);
  }
  const bool is_known_elsewhere = is_loopback(own_address) && launch_store.check({kMasterAddress});
  return is_known_elsewhere ? launch_store.get_to_str(kMasterAddress) : own_address;
}

}  // namespace rankwise
