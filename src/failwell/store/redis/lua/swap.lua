-- commit.lua for the commonest edits, at half its cost: swap.py has them, and their arguments.

local name, expected, new, record_name, record, fence, opened, member, blob = unpack(ARGV, 1, 9)
local taking, child = ARGV[10] == 'take', ARGV[10] == 'open' and ARGV[12] or name
local book, state, tags, task, packed, old, old_record, fenced, has_child = unpack(
  call('HMGET', RUN, 'book', 'state', 'tags', 'task', 'z:0', name, record_name, fence, child))
local open, version, finish_by, cancelled, grown, saved_grown = (book or ''):match(READ_BOOK)
open = open and open + opened + (has_child and 0 or 1)

local holds = open and open > 0 and state == 'running' and task and not (packed or fenced)
if holds and taking and not old then
  holds = not (tombstone(KEYS[7], ARGV[14]) or tombstone(KEYS[8], ARGV[15]))
elseif old ~= expected then
  holds = false
end
if not holds then
  local stored = {book = book, state = state, tags = tags, ['z:0'] = packed}
  stored[name], stored[fence] = old, fenced
  return {cjson.encode({stored = stored})}
end

grown = grown + cost(#new) + cost(#record) - cost(#(old or '')) - cost(#(old_record or ''))
if taking then
  saved_grown = saved_grown + set_blob(blob, ARGV[11])
  call('SADD', KEYS[5], member)
  call('ZADD', KEYS[6], ('%d'):format(now + ARGV[12]), ARGV[13])
else
  if KEYS[7] and not store_result(KEYS[7], unpack(ARGV, 18)) then return false end
  call('SREM', KEYS[5], member)
  call('HINCRBY', KEYS[6], ARGV[11], '1')
  if not has_child then
    call('HSET', RUN, unpack(ARGV, 12, 15))
    grown = grown + cost(#ARGV[13]) + cost(#ARGV[15])
    local fits = #ARGV[17] > 0 and not over('room', #ARGV[17])
    if fits then saved_grown = saved_grown + set_blob(ARGV[16], ARGV[17]) end
  end
  saved_grown = count('blob_size', 'saved', saved_grown + set_blob(blob))
  grown = count('size', 'rows', grown)
end
book = BOOK:format(open, version + 1, finish_by, cancelled, grown, saved_grown)
call('HSET', RUN, 'book', book, 'updated', NOW, name, new, record_name, record)
return book .. '\nrunning\n' .. (tags or '')
